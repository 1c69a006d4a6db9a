//! `secmpi shell` on a terminal.

use secmpi_tests::{Run, Sandbox};

#[test]
fn an_interactive_shell_has_a_terminal_that_takes_ctrl_c_and_is_restored() {
    let sandbox = Sandbox::new();
    let session = "stty rows 31 cols 99; before=$(stty -g); secmpi shell --local 2; status=$?
        test $before = $(stty -g) && echo restored after $status";
    let mut terminal = sandbox.command("script").args(["-qec", session, "/dev/null"]).start();
    terminal.await_line("admitted");
    // mpirun would swallow the next command, if that came before its end.
    terminal.send("echo size $(stty size); mpirun hostname </dev/null | sed s/node/host/\n").await_line("size 31 99");
    terminal.await_line("host1");
    terminal.send("sh -c 'echo wait$((1+1)); sleep 600'\n").await_line("wait2");
    terminal.send("\x03").send("echo back$((1+2))\n").await_line("back3");
    terminal.send("exit 6\n").await_line("restored after 6");
    terminal.finish().succeeds();
    sandbox.assert_nothing_left();
}
