//! Checks the op reference in docs/ops against the registry.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use rustops::ops::{Attribute, Attributes, Declaration, registry};

/// The text under each second-level heading.
fn sections() -> BTreeMap<String, String> {
    let pages = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/ops").read_dir().unwrap();
    let pages: Vec<_> = pages.map(|page| std::fs::read_to_string(page.unwrap().path()).unwrap()).collect();
    let sections = pages.iter().flat_map(|page| page.split("\n## ").skip(1));
    sections
        .map(|section| section.split_once('\n').unwrap())
        .map(|(title, text)| (title.into(), text.into()))
        .collect()
}

/// The attributes that an op asks for, when each is given in turn the first form that lets it go on.
fn attribute_names(op: &Declaration) -> Vec<String> {
    let forms = [
        None,
        Some(Attribute::Ints(vec![1])),
        Some(Attribute::Floats(vec![1.0; 2])),
        Some(Attribute::Text(op.selector.map_or("avg", |(_, values)| values[0]).into())),
    ];
    let asked = RefCell::new(Vec::<(String, usize)>::new());
    let answer = |name: &str| {
        let mut asked = asked.borrow_mut();
        let index = asked.iter().position(|(other, _)| other == name).unwrap_or(asked.len());
        if index == asked.len() {
            asked.push((name.to_owned(), 0));
        }
        forms.get(asked[index].1).unwrap_or_else(|| panic!("no form of {name} suits {}", op.name)).clone()
    };
    while let Err(error) = (op.build)(&Attributes(&answer)) {
        let mut asked = asked.borrow_mut();
        let blamed = asked.iter_mut().rfind(|(name, _)| error.message.contains(&format!("'{name}'")));
        blamed.unwrap_or_else(|| panic!("{}: {error}", op.name)).1 += 1;
    }
    // Only the passes write this one.
    asked.into_inner().into_iter().map(|(name, _)| name).filter(|name| name != "channels_last").collect()
}

#[test]
fn every_op_has_a_section_that_names_all_of_it() {
    let sections = sections();
    let mut missing = Vec::new();
    for op in registry() {
        let text = sections.get(op.name).unwrap_or_else(|| panic!("{} has no section", op.name));
        let ports = op.inputs.iter().chain(op.outputs).map(|port| port.name);
        let domains = op.qualified_names().map(|(domain, _)| if domain.is_empty() { "\"\"" } else { domain });
        let attributes = attribute_names(op);
        let fixed: Vec<_> = op.names().skip(1).chain(domains).chain(ports).collect();
        let names = fixed.into_iter().chain(attributes.iter().map(String::as_str));
        missing.extend(
            names
                .filter(|name| !text.contains(&format!("`{name}`")))
                .map(|name| format!("{}: {name}", op.name)),
        );
    }
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn the_index_lists_exactly_the_registry() {
    let index = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/ops.md")).unwrap();
    let rows =
        index.lines().take_while(|line| !line.starts_with("## ")).filter(|line| line.starts_with("| ["));
    let listed: Vec<_> =
        rows.map(|row| (row[3..].split(']').next().unwrap(), row.contains("CUDA"))).collect();
    assert_eq!(listed, registry().map(|op| (op.name, op.has_cuda())).collect::<Vec<_>>());
}

#[test]
fn the_index_has_every_name_that_an_error_may_show() {
    let index = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/ops.md")).unwrap();
    for op in registry() {
        let row = index.lines().find(|line| line.starts_with(&format!("| [{}]", op.name))).unwrap();
        assert!(op.names().skip(1).all(|name| row.contains(&format!("`{name}`"))), "{row}");
    }
}
