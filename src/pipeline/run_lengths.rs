//! Masks as COCO has them: the lengths of runs down the columns, beginning with a run of background.

use std::ops::Range;

use super::picture::Size;

pub struct RunLengths(Vec<usize>);

impl RunLengths {
    /// The stretches that the mask covers, where pixel (x, y) is number `x * height + y`.
    pub fn covered(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.0.as_chunks::<2>().0.iter().map(move |[gap, len]| {
            end += gap + len;
            end - len..end
        })
    }

    /// The ASCII form that pycocotools reads: differences between runs, five bits to a character.
    pub fn write_coco(&self, text: &mut Vec<u8>) {
        for (index, &run) in self.0.iter().enumerate() {
            let mut rest = run as i64 - if index > 2 { self.0[index - 2] as i64 } else { 0 };
            loop {
                let bits = (rest & 0x1f) as u8;
                rest >>= 5;
                let is_last = rest == if bits & 0x10 == 0 { 0 } else { -1 };
                text.push(b'0' + bits + if is_last { 0 } else { 0x20 });
                if is_last {
                    break;
                }
            }
        }
    }
}

/// Takes a mask row by row, and keeps only where each differs from the one above.
pub(super) struct Encoder {
    picture: Size,
    left: usize,
    y: usize,
    above: Vec<bool>,
    /// Each one's column, from `left`, and its row.
    changes: Vec<[u32; 2]>,
}

impl Encoder {
    /// For rows that are `width` long, from `corner` down. The rest of the picture is background.
    pub fn new(picture: Size, [left, top]: Size, width: usize) -> Self {
        Self { picture, left, y: top, above: vec![false; width], changes: Vec::new() }
    }

    pub fn push(&mut self, row: &[bool]) {
        const CHUNK: usize = 32;
        if row != self.above {
            let chunks = row.chunks(CHUNK).zip(self.above.chunks(CHUNK)).enumerate();
            for (index, (own, above)) in chunks.filter(|(_, (own, above))| own != above) {
                let changed = (0..own.len()).filter(|&x| own[x] != above[x]);
                self.changes.extend(changed.map(|x| [(index * CHUNK + x) as u32, self.y as u32]));
            }
            self.above.copy_from_slice(row);
        }
        self.y += 1;
    }

    pub fn finish(mut self) -> RunLengths {
        self.push(&vec![false; self.above.len()]);
        // A counting sort by column, which keeps the rows in order.
        let mut starts = vec![0; self.above.len() + 1];
        self.changes.iter().for_each(|&[x, _]| starts[x as usize + 1] += 1);
        (1..starts.len()).for_each(|x| starts[x] += starts[x - 1]);
        let mut positions = vec![0; self.changes.len()];
        for [x, y] in self.changes.iter().map(|change| change.map(|part| part as usize)) {
            positions[starts[x]] = (self.left + x) * self.picture[1] + y;
            starts[x] += 1;
        }
        // A run that ends at the foot of one column may go on at the head of the next.
        let lone = positions.chunk_by(usize::eq).filter(|same| same.len() == 1).map(|same| same[0]);
        let total = self.picture[0] * self.picture[1];
        let mut start = 0;
        let ends = lone.filter(|&position| position < total).chain([total]);
        RunLengths(ends.map(|end| end - std::mem::replace(&mut start, end)).collect())
    }
}
