//! Shows that the ops target gets past the checks of every op, and into its kernel.
//! `RUNS=1000000 cargo test -p rustops-fuzz --test ops -- --nocapture` prints the shares.

use std::collections::BTreeMap;

use rustops::ops::{private_registry, registry};

#[test]
fn noise_reaches_every_kernel() {
    let runs = std::env::var("RUNS").map_or(10_000, |runs| runs.parse().unwrap());
    let mut tally = BTreeMap::<_, [usize; 2]>::new();
    for seed in 0..runs {
        let mut data = [0; 200];
        fastrand::Rng::with_seed(seed).fill(&mut data);
        let (op, wrote) = rustops_fuzz::ops::run(&data);
        tally.entry(op).or_default()[usize::from(wrote)] += 1;
    }
    assert_eq!(tally.len(), registry().chain(private_registry()).count());
    for (op, [missed, reached]) in tally {
        let percent = 100 * reached / (missed + reached);
        println!("{op}: {percent}% of {} runs", missed + reached);
        assert!(percent >= 15, "few cases reach the kernel of {op}");
    }
}
