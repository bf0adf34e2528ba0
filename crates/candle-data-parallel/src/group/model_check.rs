//! The rendezvous under shuttle, which runs each scenario under many interleavings and fails on any deadlock.

/// The same source, on shuttle's locks.
#[allow(clippy::duplicate_mod, dead_code)]
#[path = "rendezvous.rs"]
mod rendezvous;

use std::sync::Arc;

use shuttle::sync;

use self::rendezvous::{Rendezvous, Topic};
use crate::error::{Result, invalid};

const ALL: [usize; 3] = [0, 1, 2];

fn meet(rendezvous: &Rendezvous, topic: Topic, rank: usize) -> Result<Vec<usize>> {
    rendezvous.post(topic, rank, rank * 10 + topic.1);
    rendezvous.collect(topic, rank, &ALL)
}

/// Runs `job` as the workers do: each leaves the rendezvous with its outcome.
fn explore(job: fn(&Rendezvous, usize) -> Result<()>, check: fn(&Rendezvous, &[Result<()>])) {
    let scenario = move || {
        let rendezvous = Arc::new(Rendezvous::new(4, &ALL));
        let start = |rank| {
            let rendezvous = rendezvous.clone();
            shuttle::thread::spawn(move || {
                let outcome = job(&rendezvous, rank);
                rendezvous.leave(rank, outcome.is_err());
                outcome
            })
        };
        check(&rendezvous, &ALL.map(start).map(|thread| thread.join().unwrap()));
        assert!(rendezvous.running().is_empty());
    };
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, 3000), Default::default()).run(scenario);
    shuttle::check_dfs(scenario, Some(3000));
}

#[test]
fn every_replica_gets_each_rounds_values_in_order() {
    explore(
        |rendezvous, rank| {
            for round in 0..2 {
                assert_eq!(meet(rendezvous, ("a", round), rank)?, [round, 10 + round, 20 + round]);
            }
            Ok(())
        },
        |_, outcomes| assert!(outcomes.iter().all(Result::is_ok)),
    );
}

#[test]
fn a_failure_frees_the_others_and_is_the_only_cause() {
    explore(
        |rendezvous, rank| {
            meet(rendezvous, ("a", 0), rank)?;
            if rank == 1 {
                invalid!("broken");
            }
            meet(rendezvous, ("a", 1), rank).map(drop)
        },
        |rendezvous, outcomes| {
            assert!(outcomes.iter().all(Result::is_err));
            assert_eq!(ALL.map(|rank| rendezvous.was_interrupted(rank)), [true, false, true]);
        },
    );
}

#[test]
fn a_replica_that_finishes_early_is_named() {
    explore(
        |rendezvous, rank| if rank == 2 { Ok(()) } else { meet(rendezvous, ("a", 0), rank).map(drop) },
        |_, outcomes| {
            assert!(outcomes[0].is_err() && outcomes[1].is_err());
            assert!(outcomes.iter().any(|outcome| format!("{outcome:?}").contains("replica 2 never reached")));
        },
    );
}

#[test]
fn replicas_at_different_meetings_fail_and_do_not_hang() {
    explore(
        |rendezvous, rank| meet(rendezvous, ("a", rank % 2), rank).map(drop),
        |_, outcomes| assert!(outcomes.iter().all(Result::is_err)),
    );
}

#[test]
fn a_one_way_hand_off_outlives_its_sender() {
    explore(
        |rendezvous, rank| {
            rendezvous.post(("a", 0), rank, rank);
            if rank == 0 {
                assert_eq!(rendezvous.collect::<usize>(("a", 0), 0, &[1, 2])?, [1, 2]);
            }
            Ok(())
        },
        |_, outcomes| assert!(outcomes.iter().all(Result::is_ok)),
    );
}
