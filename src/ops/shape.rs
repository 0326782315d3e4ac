//! Shapes that may be partly unknown.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    Fixed(usize),
    /// Known only by a name, such as "batch". The number stands for that name, and ops just pass it on.
    Named(usize),
    Unknown,
}

impl Dim {
    pub fn size(self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(size) } else { None }
    }

    /// A size computed from this one, if this one is known and `compute` succeeds.
    pub fn map(self, compute: impl FnOnce(usize) -> Option<usize>) -> Self {
        self.size().and_then(compute).map_or(Self::Unknown, Self::Fixed)
    }

    /// The size that broadcasting the two gives, if they fit each other.
    pub fn broadcast(self, other: Self) -> Self {
        match (self, other) {
            (Self::Fixed(1), other) => other,
            (own @ Self::Fixed(_), _) | (own, Self::Fixed(1)) => own,
            (own, other) if own == other => own,
            _ => Self::Unknown,
        }
    }

    pub fn times(self, other: Self) -> Self {
        self.map(|size| size.checked_mul(other.size()?))
    }
}

/// A map with no pixels is 0 x 0, so that nothing is sized by its other side or loops over it.
pub fn map_size(height: usize, width: usize) -> [usize; 2] {
    if height.min(width) == 0 { [0; 2] } else { [height, width] }
}

/// The shapes of a node's inputs. An absent input and one of unknown rank are both `None`.
pub struct Shapes(pub Vec<Option<Vec<Dim>>>);

impl Shapes {
    pub fn of(&self, input: usize) -> Option<&[Dim]> {
        self.0.get(input)?.as_deref()
    }

    pub fn dim(&self, input: usize, axis: usize) -> Dim {
        self.of(input).and_then(|dims| dims.get(axis)).copied().unwrap_or(Dim::Unknown)
    }
}
