//! Winograd's transforms along one axis. A line of `SIDE` inputs gives two fewer outputs.
//!
//! They evaluate polynomials at 0, at pairs of opposite points and at infinity, and interpolate the product.

use fearless_simd::prelude::*;

const MOST_PAIRS: usize = 3;

/// What follows from the points. Polynomials are in the square of x, from the lowest power up.
struct Constants {
    points: [f32; MOST_PAIRS],
    /// For each pair, the polynomial whose roots are the other pairs. The last has all the roots.
    polynomials: [[f32; MOST_PAIRS + 1]; MOST_PAIRS + 1],
    /// What a pair adds to each output. They hold the interpolation's divisors, which spares the kernels' transform.
    shares: [[f32; 2 * MOST_PAIRS]; MOST_PAIRS],
}

impl Constants {
    /// Points on both sides of 1 round least. These few bits keep the polynomials exact.
    const fn of(side: usize) -> Self {
        let (pairs, points) = (side / 2 - 1, if side == 6 { [0.625, 1.5, 0.0] } else { [0.5, 1.0, 2.0] });
        let mut own = Self { points, polynomials: [[1.0, 0.0, 0.0, 0.0]; _], shares: [[0.0; _]; _] };
        let mut index = 0;
        while index < (MOST_PAIRS + 1) * pairs {
            let (pair, other) = (index / pairs, index % pairs);
            if pair != other {
                let ([a, b, c, d], root) = (own.polynomials[pair], points[other] * points[other]);
                own.polynomials[pair] = [-root * a, a - root * b, b - root * c, c - root * d];
            }
            index += 1;
        }
        index = 0;
        while index < pairs * (side - 2) {
            let (pair, output) = (index % pairs, index / pairs);
            let ([a, b, c, _], square) = (own.polynomials[pair], points[pair] * points[pair]);
            own.shares[pair][output] = match output {
                0 => 0.5 / (square * (a + square * (b + square * c))),
                _ => own.shares[pair][output - 1] * points[pair],
            };
            index += 1;
        }
        own
    }
}

/// The point at which a position evaluates the kernel, unless that is 0 or infinity.
pub fn point<const SIDE: usize>(position: usize) -> Option<f32> {
    let point = || const { Constants::of(SIDE).points }[(position - 1) / 2];
    (1..SIDE - 1).contains(&position).then(|| if position % 2 == 1 { point() } else { -point() })
}

#[inline(always)]
pub fn kernel<S: Simd, V: SimdFloat<S, Element = f32>, const SIDE: usize>([a, b, c]: [V; 3]) -> [V; SIDE] {
    let (points, mut line) = (const { Constants::of(SIDE).points }, [a; SIDE]);
    for pair in 0..SIDE / 2 - 1 {
        let even = c.mul_add(points[pair] * points[pair], a);
        [line[2 * pair + 1], line[2 * pair + 2]] =
            [b.mul_add(points[pair], even), b.mul_add(-points[pair], even)];
    }
    line[SIDE - 1] = c;
    line
}

#[inline(always)]
pub fn input<S: Simd, const SIDE: usize>(values: [S::f32s; SIDE]) -> [S::f32s; SIDE] {
    let (Constants { points, polynomials, .. }, pairs) = (const { Constants::of(SIDE) }, SIDE / 2 - 1);
    let mut line = values;
    for pair in 0..pairs {
        let odd = weigh::<S>(&values[1..], &polynomials[pair][..pairs - 1]);
        let even = weigh::<S>(&values[2..], &polynomials[pair][..pairs - 1]);
        [line[2 * pair + 1], line[2 * pair + 2]] =
            [odd.mul_add(points[pair], even), odd.mul_add(-points[pair], even)];
    }
    line[0] = weigh::<S>(&values, &polynomials[MOST_PAIRS][..pairs]);
    line[SIDE - 1] = weigh::<S>(&values[1..], &polynomials[MOST_PAIRS][..pairs]);
    line
}

/// Sums every other value, by a polynomial's coefficients but its highest, which is 1.
#[inline(always)]
fn weigh<S: Simd>(values: &[S::f32s], coefficients: &[f32]) -> S::f32s {
    let mut sum = values[2 * coefficients.len()];
    for (power, &coefficient) in coefficients.iter().enumerate() {
        sum = values[2 * power].mul_add(coefficient, sum);
    }
    sum
}

#[inline(always)]
pub fn output<S: Simd, const SIDE: usize, const STEP: usize>(values: [S::f32s; SIDE]) -> [S::f32s; STEP] {
    let Constants { polynomials, shares, .. } = const { Constants::of(SIDE) };
    let mut line = [values[0] * (1.0 / polynomials[MOST_PAIRS][0]); STEP];
    line[STEP - 1] = values[SIDE - 1];
    for pair in 0..SIDE / 2 - 1 {
        let (plus, minus) = (values[2 * pair + 1], values[2 * pair + 2]);
        let terms = [plus + minus, plus - minus];
        for (index, sum) in line.iter_mut().enumerate() {
            let (term, share) = (terms[index % 2], shares[pair][index]);
            let is_first = pair == 0 && (1..STEP - 1).contains(&index);
            *sum = if is_first { term * share } else { term.mul_add(share, *sum) };
        }
    }
    line
}
