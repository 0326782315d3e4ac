//! Configurations that Triton checks too, so that no test through it can reach our own check.

use rustops::backend::config::Config;
use rustops::backend::contract::Contract;
use rustops::graph::Signature;
use rustops::graph::onnx::{Model, ValueInfo};
use rustops::tensor::DType;

#[test]
fn a_batch_input_must_be_of_a_type_that_we_compute() {
    let mut model = Model::default();
    model.graph.mut_or_insert_default().input =
        ["x", "count"].map(|name| ValueInfo::of(name, DType::Bool, None)).into();
    let config = serde_json::json!({
        "input": [{"name": "x", "data_type": "TYPE_BOOL", "dims": [1]}],
        "batch_input": [{
            "kind": "BATCH_ELEMENT_COUNT", "target_name": ["count"], "data_type": "TYPE_BOOL", "source_input": ["x"],
        }],
    });
    let refusal = Contract::new(&Config::parse(&config).unwrap(), &Signature::of(&model)).err().unwrap();
    assert_eq!(refusal.message, "batch_input 'count' must be INT32 or FP32");
}
