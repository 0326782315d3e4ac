//! Any op, on a valid case that is then damaged. It must refuse the case or give outputs that depend on it alone.

mod damage;
mod draw;
mod rig;
mod valid;

use damage::{SIZES, damage};
use draw::Draw;
use rig::Setup;
use rustops::Result;
use rustops::cpu::simd::supported_levels;
use rustops::error::Kind;
use rustops::ops::standalone::Case;
use rustops::ops::{Declaration, Dim, Shapes, private_registry, registry};
use rustops::tensor::{DType, HostTensor};
use valid::{Load, valid_case};

/// Larger outputs would only make runs slow.
const MOST_OUTPUT_BYTES: usize = 1 << 18;

pub fn check(data: &[u8]) {
    run(data);
}

/// Returns the op's name, and whether its kernel wrote anything.
pub fn run(data: &[u8]) -> (&'static str, bool) {
    let draw = &mut Draw::new(data);
    let declaration = draw.pick(&registry().chain(private_registry()).collect::<Vec<_>>());
    let first = Setup {
        level: draw.pick(&supported_levels()),
        wants_optional_outputs: !draw.one_in(3),
        most_output_bytes: MOST_OUTPUT_BYTES,
        ..Setup::default()
    };
    let second = Setup {
        threads: draw.pick(&[2, 1, 3, 16]),
        stale: draw.pick(&[0, 0x3c, 0x7b]),
        is_contrary: true,
        ..first
    };
    let (is_half, damages) = (draw.one_in(3), draw.size(0..=4));
    let load = Load { images: draw.pick(&[1, 2, 1, 3]), items: draw.side(150) };
    let mut case = valid_case(declaration.name, load, draw);
    if is_half && declaration.types.contains(&DType::F16) {
        case = case.to_half();
    }
    (0..damages).for_each(|_| damage(declaration, &mut case, draw));
    infer_shapes(declaration, &case, draw);

    let [one, other] = [first, second].map(|setup| setup.run(declaration, &case));
    if let Err(complaint) = compare(&one, &other, first.threads == second.threads) {
        let inputs: Vec<_> =
            case.inputs.iter().map(|input| input.as_ref().map(|own| (own.dtype(), own.shape()))).collect();
        panic!("{}: {complaint}\n{second:?}\n{inputs:?}\n{:?}", declaration.name, case.attributes);
    }
    (declaration.name, one.is_ok_and(|outputs| outputs.iter().any(|output| !output.bytes().is_empty())))
}

/// A model may declare any shapes at all, and inference only has to survive them.
fn infer_shapes(declaration: &Declaration, case: &Case, draw: &mut Draw) {
    let Ok(op) = case.build(declaration) else { return };
    let mut dim = |&size: &usize| {
        let wild = Dim::Fixed(draw.pick(&SIZES));
        draw.pick(&[Dim::Fixed(size), Dim::Fixed(size), Dim::Unknown, Dim::Named(0), wild])
    };
    let shapes = case.inputs.iter().map(|input| Some(input.as_ref()?.shape().iter().map(&mut dim).collect()));
    assert_eq!(op.output_shapes(&Shapes(shapes.collect())).len(), declaration.outputs.len());
}

/// Stale bytes read as NaN in one run and as a number in the other, so an element that is not written differs.
/// Which NaN a sum of two gives depends on how the work is cut.
fn compare(
    one: &Result<Vec<HostTensor>>,
    other: &Result<Vec<HostTensor>>,
    is_cut_alike: bool,
) -> Result<(), String> {
    let errors: Vec<_> = [one, other].into_iter().filter_map(|result| result.as_ref().err()).collect();
    let has = |kind| errors.iter().any(|error| error.kind == kind);
    // How much scratch memory a run takes does depend on the threads.
    if has(Kind::Internal) || errors.len() == 1 && !has(Kind::Unavailable) {
        return Err(format!("{errors:?}"));
    }
    let (Ok(one), Ok(other)) = (one, other) else { return Ok(()) };
    for (output, (one, other)) in one.iter().zip(other).enumerate().filter(|(_, (one, other))| one != other) {
        assert_eq!(one.shape(), other.shape());
        for (index, (one, other)) in one.to_f64().into_iter().zip(other.to_f64()).enumerate() {
            let is_excused = !is_cut_alike && one.is_nan() && other.is_nan();
            if one.to_bits() != other.to_bits() && !is_excused {
                return Err(format!("output {output}[{index}] is {one} and then {other}"));
            }
        }
    }
    Ok(())
}
