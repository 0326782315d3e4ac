//! Classification.

use super::{Output, Source, Task, View};
use crate::pipeline::params::setting;
use crate::pipeline::{Field, Findings};
use crate::settings::Settings;
use crate::{Result, ensure};

/// The component is the name of mmpretrain's head, whose outputs are all alike.
pub fn is_head(name: &str) -> bool {
    name.ends_with("ClsHead") || name == "ConformerHead"
}

pub struct Classifier {
    /// `None` for every class, in order.
    best: Option<usize>,
    needs_softmax: bool,
}

impl Classifier {
    pub fn read(Source { params, .. }: Source, head: &str, settings: &mut Settings) -> Result<Self> {
        let is_multi_label = head.starts_with("MultiLabel") || head.starts_with("CSRA");
        let best = match setting(settings, "topk")? {
            None if !is_multi_label => Some(params.or("topk", 1)?),
            set => set,
        };
        ensure!(best != Some(0), "'topk' cannot be 0");
        Ok(Self { best, needs_softmax: params.or("softmax", false)? })
    }
}

impl Task for Classifier {
    fn fields(&self) -> Vec<Field> {
        vec![Field::Labels, Field::Scores]
    }

    fn decode(&self, outputs: &[Output], _: &View, found: &mut Findings) -> Result<()> {
        outputs[0].full_sizes::<1>("[classes]")?;
        let mut scores = outputs[0].floats()?;
        if self.needs_softmax {
            let (_, greatest) = super::peak(&scores);
            let total: f32 = scores.iter().map(|score| (score - greatest).exp()).sum();
            scores.to_mut().iter_mut().for_each(|score| *score = (*score - greatest).exp() / total);
        }
        let mut labels: Vec<_> = (0..scores.len()).collect();
        if let Some(best) = self.best {
            let order = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
            if best < labels.len() {
                labels.select_nth_unstable_by(best, order);
                labels.truncate(best);
            }
            labels.sort_unstable_by(order);
        }
        (found.labels, found.scores) = labels.into_iter().map(|label| (label as i32, scores[label])).unzip();
        Ok(())
    }
}
