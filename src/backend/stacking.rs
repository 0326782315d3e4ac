//! Whether rows may share a run.

use super::config::Config;
use super::contract::{Contract, Layout};
use crate::runtime::Session;

/// Why each row must run alone, if it must. `choice` is the parameter `stacking`.
pub fn obstacle(
    config: &Config,
    contract: &Contract,
    session: &Session,
    choice: Option<bool>,
) -> Option<String> {
    if let Some(feed) = contract.feeds.iter().find(|feed| feed.layout == Layout::Scalar) {
        return Some(format!("input {:?} is a scalar in the graph", feed.name));
    }
    if let Some(stacks) = choice {
        return (!stacks).then(|| "the parameter 'stacking' is off".to_owned());
    }
    // Such a model is written for a whole batch, and its configuration says how to tell the requests apart.
    let is_ragged = contract.feeds.iter().any(|feed| feed.layout == Layout::Ragged);
    if is_ragged || !config.batch_input.is_empty() || !config.batch_output.is_empty() || contract.keeps_rows {
        return None;
    }
    let is_fed = |name: &str| contract.feeds.iter().any(|feed| feed.name.to_bytes() == name.as_bytes());
    if let Some(input) = session.signature.inputs.iter().find(|input| input.optional && is_fed(&input.name)) {
        return Some(format!("input '{}' stands for a weight", input.name));
    }
    session
        .rows
        .stacking_obstacle(|name| contract.fetches.iter().any(|own| own.name.to_bytes() == name.as_bytes()))
}
