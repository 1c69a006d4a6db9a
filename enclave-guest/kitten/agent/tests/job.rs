//! Whole jobs of real agents, links and relays, over a stand-in mailbox that loses and alters frames.

#[path = "../../relay/tests/stand_in/mod.rs"]
mod stand_in;

use secmpi_attest::{Attester, Policy, Start, Verifier};
use secmpi_kitten::owner::{Job, JobError};
use secmpi_kitten::{Agent, Assignment, Output, self_test};
use secmpi_stream::Address;
use secmpi_stream::frame::Packet;
use secmpi_wire::{Assurance, JobId, SigningKey};
use stand_in::{World, lossy};
use std::io::Write;
use std::sync::{Arc, Mutex};

const VMS: [Address; 3] = [Address { node: 1, vm: 0 }, Address { node: 2, vm: 0 }, Address { node: 2, vm: 1 }];
const SECRET: &[u8] = b"a secret argument";

struct Outcome {
    result: Result<(), JobError>,
    output: String,
    stopped: Vec<String>,
}

/// Ends a VM's thread without a panic's message.
fn halt() -> ! {
    std::panic::resume_unwind(Box::new(()))
}

fn start_vms(world: &World, owner: &SigningKey, program: fn(Agent, World) -> !) {
    for address in VMS {
        let (world, owner) = (world.clone(), owner.public());
        std::thread::spawn(move || {
            let attester = Attester::new(&[owner], Start::AtBoot, None).unwrap();
            let joined = Agent::join(world.stack(address), owner, |session, ask| attester.answer(session, ask), halt);
            joined.map(|agent| program(agent, world))
        });
    }
}

fn run_job(world: &World, owner: Arc<SigningKey>, minimum: Assurance) -> Outcome {
    let (id, mut output) = (JobId::random(), String::new());
    let verifier = Verifier::embedded(Policy::builtin(minimum), owner.clone(), id).unwrap();
    let vms = VMS.map(|vm| (format!("{}/{}", vm.node, vm.vm), vm));
    let mut job = Job::new(world.stack(Address::OWNER), id, owner, &vms).unwrap();
    let mut print = |_, _, data: &[u8]| {
        output += str::from_utf8(data).unwrap();
        Ok(())
    };
    let assignment = Assignment { arguments: vec![SECRET.to_vec()], ..Assignment::default() };
    let started = job.admit(&verifier).and_then(|_| job.start(&verifier, assignment));
    let (result, stopped) = match started {
        Ok(_) => (job.serve(&mut print), job.stop(&mut print)),
        Err(error) => (Err(error), Vec::new()),
    };
    Outcome { result, output, stopped }
}

fn run(world: &World, program: fn(Agent, World) -> !) -> Outcome {
    let owner = Arc::new(SigningKey::generate().unwrap());
    start_vms(world, &owner, program);
    run_job(world, owner, Assurance::Unattested)
}

fn self_test(agent: Agent, _: World) -> ! {
    agent.print(Output::Standard, &agent.assignment().arguments[0]);
    self_test::run(agent)
}

/// Flips a bit of data in every full frame that `chosen` picks.
fn altering(chosen: fn(&Packet) -> bool) -> World {
    World::new(move |mut frame| {
        if Packet::from_ethernet(&frame).is_some_and(|packet| packet.payload.len() > 4000 && chosen(&packet)) {
            frame[2000] ^= 1;
        }
        vec![frame]
    })
}

#[test]
fn a_job_survives_lost_frames_and_nothing_travels_in_clear() {
    let (seen, mut cable) = (Arc::new(Mutex::new(Vec::<u8>::new())), lossy(25));
    let tap = seen.clone();
    let world = World::new(move |frame| {
        tap.lock().unwrap().extend(&frame);
        cable(frame)
    });
    let Outcome { result, output, .. } = run(&world, self_test);
    result.unwrap();
    assert!(
        output.contains("are correct; VMs tested: 3") && output.matches("a secret argument").count() == 3,
        "{output}"
    );
    let seen = seen.lock().unwrap();
    assert!(seen.len() > 250_000);
    for text in [self_test::MARKER, SECRET] {
        assert!(!seen.windows(text.len()).any(|window| window == text));
    }
}

#[test]
fn an_altered_frame_between_ranks_ends_the_job_and_names_both() {
    let outcome = run(&altering(|packet| packet.from == VMS[0] && packet.to == VMS[1]), self_test);
    let message = outcome.result.unwrap_err().to_string();
    assert!(message.starts_with("authentication failed between rank 1 on 2/0 and rank 0 on 1/0"), "{message}");
}

#[test]
fn altered_output_ends_the_job_and_is_not_printed() {
    let outcome = run(&altering(|packet| packet.to == Address::OWNER), |agent, _| {
        agent.print(Output::Standard, &[b'x'; 10_000]);
        agent.exit(0)
    });
    assert!(matches!(outcome.result, Err(JobError::Tampered(..))) && outcome.output.is_empty());
}

#[test]
fn a_crash_ends_the_job_and_the_neighbours_still_answer() {
    let outcome = run(&World::new(|frame| vec![frame]), |agent, world| {
        if agent.rank() == 1 {
            world.crash(VMS[1]);
            halt();
        }
        self_test::run(agent)
    });
    assert_eq!(outcome.result.unwrap_err().to_string(), "2/0 has crashed");
    assert_eq!(outcome.stopped, ["1/0", "2/1"]);
}

#[test]
fn a_rank_that_exits_early_does_not_hang_the_others() {
    let outcome = run(&World::new(|frame| vec![frame]), |agent, _| match agent.rank() {
        2 => agent.exit(0),
        _ => self_test::run(agent),
    });
    assert_eq!(outcome.result.unwrap_err().to_string(), "2/1 exited while other ranks wait for it");
}

#[test]
fn an_agent_refuses_strangers_and_then_serves_its_owner() {
    let world = World::new(|frame| vec![frame]);
    let [owner, stranger] = [(); 2].map(|()| Arc::new(SigningKey::generate().unwrap()));
    start_vms(&world, &owner, self_test);
    let babbler = world.stack(Address { node: 1, vm: 1 });
    let mut stream = babbler.connect(VMS[0], 0);
    stream.write_all(b"not TLS at all").unwrap();
    while !babbler.is_settled() {
        babbler.wait().unwrap();
    }
    let refused = run_job(&world, stranger, Assurance::Unattested);
    assert!(matches!(refused.result, Err(JobError::Tampered(..))) && refused.output.is_empty());
    run_job(&world, owner, Assurance::Unattested).result.unwrap();
}

#[test]
fn a_vm_without_evidence_is_not_started() {
    let (world, owner) = (World::new(|frame| vec![frame]), Arc::new(SigningKey::generate().unwrap()));
    start_vms(&world, &owner, self_test);
    let outcome = run_job(&world, owner, Assurance::Simulated);
    assert!(matches!(outcome.result, Err(JobError::Refused(..))) && outcome.output.is_empty());
}
