//! Has g++ hold each struct that crosses to a kernel to its twin: every field's name, offset and type, and
//! the size.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rustops::cuda::twins::{Kind, TWINS};

use crate::common::simulator::root;

/// `KindOf<T>` is T as a [`Kind`] tells it.
const KINDS: &str = "
template <size_t BYTES> struct PointerTo;
template <typename T, size_t LEN> struct ArrayOf;
template <typename T> struct KindOf { using Type = T; };
template <typename T> struct KindOf<T*> {
    using Type = PointerTo<sizeof(std::conditional_t<std::is_void_v<T>, char, T>)>;
};
template <typename T, size_t LEN> struct KindOf<T[LEN]> {
    using Type = ArrayOf<typename KindOf<T>::Type, LEN>;
};
";

fn in_cpp(kind: &Kind) -> String {
    match kind {
        Kind::Named(name) => name.to_string(),
        Kind::Pointer(bytes) => format!("PointerTo<{bytes}>"),
        Kind::Array(element, len) => format!("ArrayOf<{}, {len}>", in_cpp(element)),
    }
}

/// What g++ finds wrong with the twins of a file in kernels/, when `edit` has changed the file.
fn mismatches(file: &str, edit: impl FnOnce(String) -> String) -> String {
    let mut source = edit(fs::read_to_string(root().join("kernels").join(file)).unwrap()) + KINDS;
    let mut assert =
        |holds: String, claim: String| source += &format!("static_assert({holds}, {claim:?});\n");
    for twin in TWINS.iter().filter(|twin| twin.file == file) {
        let (name, size) = (twin.name, twin.size);
        assert(format!("sizeof({name}) == {size}"), format!("{name} has {size} bytes in Rust"));
        for field in twin.fields {
            let (own, offset, kind) = (field.name, field.offset, in_cpp(&field.kind));
            assert(
                format!("offsetof({name}, {own}) == {offset}"),
                format!("{name}::{own} is at {offset} in Rust"),
            );
            assert(
                format!("std::is_same_v<KindOf<decltype({name}::{own})>::Type, {kind}>"),
                format!("{name}::{own} is {kind} in Rust"),
            );
        }
        // This fails on a C++ field that lies in Rust's padding.
        let names: Vec<_> = twin.fields.iter().map(|field| field.name).collect();
        let check =
            format!("[](const {name}& twin) {{ auto& [{}] = twin; return true; }}({{}})", names.join(", "));
        assert(check, format!("{name} has {} fields in Rust", names.len()));
    }
    let checks = tempfile::NamedTempFile::new().unwrap();
    fs::write(&checks, source).unwrap();
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-w", "-Ikernels", "-include", "stddef.h"]);
    compiler.args(["-include", "tests/simulator/cuda.h", "-x", "c++"]).arg(checks.path());
    let run = compiler.current_dir(root()).env("LC_ALL", "C").output().unwrap();
    let report = String::from_utf8(run.stderr).unwrap();
    assert_eq!(run.status.success(), report.is_empty(), "{report}");
    report
}

#[test]
fn every_struct_matches_its_twin() {
    for file in BTreeSet::from_iter(TWINS.iter().map(|twin| twin.file)) {
        assert_eq!(mismatches(file, |source| source), "", "{file}");
    }
}

#[test]
fn every_kernels_struct_has_a_twin() {
    let mut kernels = 0;
    for entry in fs::read_dir(root().join("kernels")).unwrap().map(Result::unwrap) {
        let file = entry.file_name().into_string().unwrap();
        let source = if file.ends_with(".cu") { fs::read_to_string(entry.path()).unwrap() } else { continue };
        for line in source.lines().filter(|line| line.starts_with("KERNEL")) {
            let name = line.split(')').next().unwrap().rsplit(", ").next().unwrap();
            assert!(TWINS.iter().any(|twin| twin.file == file && twin.name == name), "{file}: {line}");
            kernels += 1;
        }
    }
    assert!(kernels > 0);
}

/// None of these changes the struct's size, which is all that a launch could notice.
#[test]
fn planted_mismatches_are_caught() {
    for (right, wrong, complaint) in [
        (
            "int images, channels, points;",
            "int channels, images, points;",
            "GridSample::images is at 48 in Rust",
        ),
        ("int padding;", "float padding;", "GridSample::padding is int in Rust"),
        ("int extent[3];", "unsigned extent[3];", "GridSample::extent is ArrayOf<int, 3> in Rust"),
        ("align_corners", "aligns", "no member named 'align_corners'"),
        ("has_planar_grid;", "has_planar_grid, extra;", "decomposes into 11 elements"),
    ] {
        let report = mismatches("grid_sample.cu", |source| source.replace(right, wrong));
        assert!(report.contains(complaint), "'{wrong}' gave: {report}");
    }
}
