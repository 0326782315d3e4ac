//! Holds bev_pool_v2 to its formula, computed naively in f64.

use proptest::array::uniform2;
use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, seeded};
use crate::support::sampling::{input, input_mut, with_wild_input};

const OP: &str = "bev_pool_v2";
const DEPTHS: usize = 3;
const PIXELS: usize = 4 * 5;

#[derive(Clone, Copy, Debug)]
struct View {
    cameras: usize,
    channels: usize,
    grid: [usize; 2],
    intervals: usize,
    seed: u64,
}

const PLAIN: View = View { cameras: 2, channels: 16, grid: [3, 4], intervals: 5, seed: 0 };

prop_compose! {
    fn views()(
        cameras in 1..4usize, channels in 1..100usize, grid in uniform2(1..24usize), share in 0.0..1.0,
        seed in any::<u64>(),
    ) -> View {
        View { cameras, channels, grid, intervals: ((grid[0] * grid[1]) as f64 * share) as usize, seed }
    }
}

impl View {
    fn case(&self) -> Case {
        let rng = &mut fastrand::Rng::with_seed(self.seed);
        let mut cells: Vec<_> = (0..(self.grid[0] * self.grid[1]) as i32).collect();
        rng.shuffle(&mut cells);
        let mut lists: [Vec<i32>; 5] = Default::default();
        let [depth, feat, bev, starts, lengths] = &mut lists;
        for &cell in &cells[..self.intervals] {
            let length = rng.i32(1..8);
            starts.push(bev.len() as i32);
            lengths.push(length);
            for _ in 0..length {
                depth.push(rng.usize(..self.cameras * DEPTHS * PIXELS) as i32);
                feat.push(rng.usize(..self.cameras * PIXELS) as i32);
                bev.push(cell);
            }
        }
        let case = Case::default()
            .int("out_height", self.grid[0] as i64)
            .int("out_width", self.grid[1] as i64)
            .input(HostTensor::random(&[self.cameras, DEPTHS, 4, 5], 0.0..1.0, rng))
            .input(HostTensor::random(&[self.cameras, 4, 5, self.channels], -1.0..1.0, rng));
        lists.iter().fold(case, |case, list| case.input(HostTensor::new(&[list.len()], list)))
    }

    #[track_caller]
    fn check(&self, case: &Case) {
        let [depth, feat, depth_ranks, feat_ranks, bev_ranks, starts, lengths] =
            std::array::from_fn(|port| input(case, port).to_f64());
        let shape = vec![1, self.grid[0], self.grid[1], self.channels];
        let mut values = vec![0.0; shape.iter().product()];
        for (start, length) in starts.into_iter().zip(lengths) {
            for point in start as usize..(start + length) as usize {
                for channel in 0..self.channels {
                    values[bev_ranks[start as usize] as usize * self.channels + channel] += depth
                        [depth_ranks[point] as usize]
                        * feat[feat_ranks[point] as usize * self.channels + channel];
                }
            }
        }
        assert_outputs(OP, case, &[Expected { shape, values }], 1e-5);
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn pooling_matches_the_formula(view in views()) {
        view.check(&view.case());
        view.check(&view.case().to_half());
    }

    #[test]
    fn any_list_may_be_int64(view in views(), port in 2..7usize) {
        let mut case = view.case();
        let wide: Vec<_> = input(&case, port).values::<i32>().iter().map(|&n| i64::from(n)).collect();
        case.inputs[port] = Some(HostTensor::new(&[wide.len()], &wide));
        view.check(&case);
    }
}

#[test]
fn wild_depths_stay_in_their_cells() {
    let mut case = with_wild_input(PLAIN.case(), 0, 0);
    // Of one sign, so that f32 loses nothing to cancellation.
    for port in [0, 1] {
        input_mut(&mut case, port).values_mut::<f32>().iter_mut().for_each(|value| *value = value.abs());
    }
    PLAIN.check(&case);
}

#[test]
fn no_intervals_and_empty_intervals_give_zeros() {
    for view in [View { intervals: 0, ..PLAIN }, View { intervals: 0, cameras: 0, ..PLAIN }] {
        view.check(&view.case());
    }
    let mut case = PLAIN.case();
    input_mut(&mut case, 6).values_mut::<i32>()[0] = 0;
    input_mut(&mut case, 3).values_mut::<i32>()[0] = -1;
    PLAIN.check(&case);
}

/// A plugin that reads the other spelling silently uses 128.
#[test]
fn both_spellings_of_the_size_are_read() {
    let inputs = PLAIN.case().inputs;
    PLAIN.check(&Case {
        inputs: inputs.clone(),
        ..Case::default().int("output_height", 3).int("output_width", 4)
    });
    View { grid: [128, 128], ..PLAIN }.check(&Case { inputs, ..Case::default() });
}

#[test]
fn an_index_out_of_range_is_refused() {
    for (port, values, part) in [
        (2, [-1, 120], "ranks_depth[0]"),
        (3, [-1, 40], "ranks_feat[0]"),
        (4, [-1, 12], "ranks_bev[0]"),
        (5, [-1, i32::MAX], "interval 0"),
        (6, [-1, i32::MAX], "interval 0"),
    ] {
        for value in values {
            let mut case = PLAIN.case();
            input_mut(&mut case, port).values_mut::<i32>()[0] = value;
            assert_refused(OP, &case, &[part]);
        }
    }
}

#[test]
fn inconsistent_inputs_are_named() {
    assert_refused(OP, &PLAIN.case().int("output_z", 0), &["'output_z' must be from 1"]);
    let mut case = PLAIN.case();
    input_mut(&mut case, 4).values_mut::<i32>().fill(7);
    assert_refused(OP, &case, &["two intervals name cell 7"]);
    case.inputs[6] = Some(HostTensor::new(&[1], &[1]));
    assert_refused(OP, &case, &["interval_lengths [1]", "interval_starts [5]"]);
}
