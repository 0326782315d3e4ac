//! A moment of each fuzz target on seeded noise, so that none goes stale.

#[test]
fn every_target_takes_noise() {
    for (name, check) in rustops_fuzz::TARGETS {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut data = vec![0; rng.usize(..1000)];
            rng.fill(&mut data);
            assert!(std::panic::catch_unwind(|| check(&data)).is_ok(), "{name} fails on seed {seed}");
        }
    }
}
