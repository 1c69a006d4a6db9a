//! Checks on what a program's `--help` shows.

use clap::Command;

/// The visible commands, options and values of a program that have no description.
pub fn undescribed(command: &Command) -> Vec<String> {
    let name = command.get_name();
    let mut missing = Vec::new();
    if command.get_about().is_none() {
        missing.push(name.to_owned());
    }
    for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
        let id = argument.get_id();
        if argument.get_help().is_none() {
            missing.push(format!("{name} {id}"));
        }
        // A flag has the values true and false, which the help does not list.
        if argument.get_action().takes_values() {
            let values = argument.get_possible_values();
            let bare_values = values.iter().filter(|value| value.get_help().is_none());
            missing.extend(bare_values.map(|value| format!("{name} {id}={}", value.get_name())));
        }
    }
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        missing.extend(undescribed(subcommand).iter().map(|path| format!("{name} {path}")));
    }
    missing
}

#[cfg(test)]
mod tests {
    use clap::Arg;

    use super::*;

    #[test]
    fn a_command_an_option_and_a_value_without_a_description_are_found() {
        let up = Command::new("up").arg(Arg::new("accel").value_parser(["kvm"]));
        let program = Command::new("vm").about("Manage VMs").subcommand(up);
        assert_eq!(undescribed(&program), ["vm up", "vm up accel", "vm up accel=kvm"]);
    }
}
