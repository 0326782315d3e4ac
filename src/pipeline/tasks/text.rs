//! Text recognition, by CTC or by attention.

use super::{Output, Source, Task, View, peak};
use crate::pipeline::folder::{dictionary_file, read_text};
use crate::pipeline::{Argument, Field, Findings};
use crate::{Result, ensure};

pub struct Recognizer {
    /// For each class, its text. An ignored one has none.
    symbols: Vec<Option<String>>,
    /// Without CTC, the class that ends a text.
    end: Option<usize>,
    is_ctc: bool,
}

impl Recognizer {
    pub fn read(Source { folder, params, .. }: Source, is_ctc: bool) -> Result<Self> {
        let text = read_text(&dictionary_file(folder, params)?)?;
        let lines = text.split('\n').map(|line| line.trim_end_matches('\r')).filter(|line| !line.is_empty());
        // Each symbol, with the roles by which `ignore_chars` may name it.
        let mut symbols: Vec<(String, &[&str])> = lines.map(|line| (line.to_owned(), &[][..])).collect();
        let has = |role| params.or(&format!("with_{role}"), false);
        let mut add = |is_wanted: bool, role: &str, default: &str, roles| {
            let key = format!("{role}_token");
            if is_wanted && !params.0.get(&key).is_some_and(serde_json::Value::is_null) {
                symbols.push((params.or(&key, default.to_owned())?, roles));
            }
            Ok::<_, crate::Error>(())
        };
        let is_shared = has("start")? && has("end")? && params.or("same_start_end", false)?;
        add(is_shared, "start_end", "<BOS/EOS>", &["start", "end"])?;
        add(has("start")? && !is_shared, "start", "<BOS>", &["start"])?;
        add(has("end")? && !is_shared, "end", "<EOS>", &["end"])?;
        add(has("padding")?, "padding", "<PAD>", &["padding"])?;
        add(has("unknown")?, "unknown", "<UKN>", &["unknown"])?;

        let ignored = params.or("ignore_chars", vec!["padding".to_owned()])?;
        let end = symbols.iter().position(|(_, roles)| roles.contains(&"end")).filter(|_| !is_ctc);
        let keep = |(text, roles): (String, &[&str])| {
            (!ignored.iter().any(|name| *name == text || roles.contains(&&**name))).then_some(text)
        };
        Ok(Self { symbols: symbols.into_iter().map(keep).collect(), end, is_ctc })
    }
}

impl Task for Recognizer {
    fn fields(&self) -> Vec<Field> {
        vec![Field::Count, Field::Texts, Field::TextScores]
    }

    fn crops(&self) -> Option<Argument> {
        Some(Argument::Quads)
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let ([steps, classes], known) = (outputs[0].full_sizes("[steps, classes]")?, self.symbols.len());
        ensure!(
            classes == known,
            "the network has {classes} classes, but the dictionary has {known} with its tokens"
        );
        let steps = if self.is_ctc { (steps as f64 * view.plan.valid_ratio).ceil() as usize } else { steps };
        let (mut text, mut scores, mut before) = (String::new(), Vec::new(), None);
        for (class, score) in outputs[0].floats()?.chunks_exact(classes).take(steps).map(peak) {
            let is_repeat = self.is_ctc && before.replace(class) == Some(class);
            let Some(symbol) = self.symbols[class].as_ref().filter(|_| !is_repeat) else { continue };
            if Some(class) == self.end {
                break;
            }
            text += symbol;
            scores.push(score);
        }
        found.texts.push(text);
        found
            .text_scores
            .push(scores.iter().fold(0.0, |sum, score| sum + score) / scores.len().max(1) as f32);
        Ok(())
    }
}
