//! The arena's free list, against a map of every address.

use proptest::prelude::*;
use rustops::memory::free_ranges::FreeRanges;

const SIZE: usize = 400;

proptest! {
    #[test]
    fn blocks_never_overlap_and_no_room_is_lost(steps in prop::collection::vec((any::<bool>(), 1..60usize), 0..200)) {
        let (mut gaps, mut is_used, mut blocks) = (FreeRanges::default(), [false; SIZE], Vec::new());
        gaps.give(0..SIZE);
        for (takes, number) in steps {
            if !takes && !blocks.is_empty() {
                let block: std::ops::Range<usize> = blocks.swap_remove(number % blocks.len());
                is_used[block.clone()].fill(false);
                gaps.give(block);
            } else if let Some(block) = gaps.take(number) {
                prop_assert_eq!(&is_used[block.clone()], &vec![false; number][..]);
                is_used[block.clone()].fill(true);
                blocks.push(block);
            } else {
                prop_assert!(is_used.windows(number).all(|window| window.contains(&true)));
            }
        }
        blocks.into_iter().for_each(|block| gaps.give(block));
        prop_assert!(gaps.all().eq(std::iter::once(0..SIZE)));
    }
}
