//! What a pipeline finds in a picture, and those of several pictures as tensors.

use bytemuck::Pod;

use super::geometry::{Point, Quad};
use super::picture::Size;
use super::{Field, RunLengths};
use crate::Result;
use crate::tensor::{DType, HostTensor};

/// In the picture's own coordinates. Each list is empty, or has an entry for each thing found.
#[derive(Default)]
pub struct Findings {
    pub size: Size,
    pub boxes: Vec<[f32; 4]>,
    /// The middle, the sides, and the angle in radians.
    pub rotated_boxes: Vec<[f32; 5]>,
    pub quads: Vec<Quad>,
    pub polygons: Vec<Vec<Point>>,
    pub scores: Vec<f32>,
    pub labels: Vec<i32>,
    pub masks: Vec<RunLengths>,
    pub texts: Vec<String>,
    pub text_scores: Vec<f32>,
    /// Each with its score.
    pub keypoints: Vec<Vec<[f32; 3]>>,
    /// A label for each pixel.
    pub label_map: Option<HostTensor>,
}

/// One field of several pictures, padded to the largest.
pub enum Column {
    Numbers(HostTensor),
    /// The elements end to end, and the bounds between them, from 0 on.
    Texts {
        shape: Vec<usize>,
        bytes: Vec<u8>,
        bounds: Vec<usize>,
    },
}

impl Findings {
    pub fn count(&self) -> usize {
        self.scores.len().max(self.texts.len()).max(self.keypoints.len())
    }

    /// Those of the label map, row by row.
    pub fn pixel_labels(&self) -> impl Iterator<Item = i32> {
        let labels = self.label_map.iter().flat_map(|map| map.bytes().chunks_exact(map.dtype().size()));
        labels.map(|label| label.try_into().map_or(label[0].into(), i32::from_ne_bytes))
    }

    /// Adds what was read in one of the picture's crops.
    pub(super) fn add_crop(&mut self, crop: Self) {
        self.texts.extend(crop.texts);
        self.text_scores.extend(crop.text_scores);
        self.keypoints.extend(crop.keypoints);
    }
}

impl Column {
    /// Its first axis is the pictures'.
    pub fn of(field: Field, pictures: &[Findings]) -> Result<Self> {
        let lists = Lists { pictures, len: pictures.iter().map(Findings::count).max().unwrap_or(0) };
        let each = |width, values: &dyn Fn(&Findings) -> Vec<usize>| {
            let values: Vec<_> = pictures.iter().flat_map(values).map(|value| value as i32).collect();
            Ok(Self::Numbers(HostTensor::new(&[pictures.len(), width], &values)))
        };
        match field {
            Field::ImageSize => each(2, &|own| vec![own.size[1], own.size[0]]),
            Field::Count => each(1, &|own| vec![own.count()]),
            Field::Boxes => lists.numbers(field, |own| &own.boxes),
            Field::RotatedBoxes => lists.numbers(field, |own| &own.rotated_boxes),
            Field::Quads => lists.numbers(field, |own| &own.quads),
            Field::Scores => lists.numbers(field, |own| &own.scores),
            Field::Labels => lists.numbers(field, |own| &own.labels),
            Field::TextScores => lists.numbers(field, |own| &own.text_scores),
            Field::Polygons => lists.points(|own| &own.polygons),
            Field::Keypoints => lists.points(|own| &own.keypoints),
            Field::Masks => Ok(lists.texts(|own| &own.masks, RunLengths::write_coco)),
            Field::Texts => Ok(lists.texts(|own| &own.texts, |text, bytes| bytes.extend(text.as_bytes()))),
            Field::LabelMap(dtype) => label_maps(dtype, pictures).map(Self::Numbers),
        }
    }
}

struct Lists<'a> {
    pictures: &'a [Findings],
    /// Of the longest.
    len: usize,
}

impl Lists<'_> {
    /// Labels are padded with -1, and floats with 0.
    fn numbers<T: Pod>(&self, field: Field, list: fn(&Findings) -> &Vec<T>) -> Result<Column> {
        let port = field.port();
        let inner = port.dims[1..].iter().map(|&size| size as usize);
        let shape: Vec<_> = [self.pictures.len(), self.len].into_iter().chain(inner).collect();
        let mut tensor =
            HostTensor::try_filled(port.dtype, &shape, if port.dtype == DType::I32 { u8::MAX } else { 0 })?;
        let rows = bytemuck::cast_slice_mut(tensor.bytes_mut()).chunks_exact_mut(self.len.max(1));
        rows.zip(self.pictures).for_each(|(row, own)| row[..list(own).len()].copy_from_slice(list(own)));
        Ok(Column::Numbers(tensor))
    }

    /// A short list of points repeats its last.
    fn points<const N: usize>(&self, list: fn(&Findings) -> &Vec<Vec<[f32; N]>>) -> Result<Column> {
        let most = self.pictures.iter().flat_map(list).map(Vec::len).max().unwrap_or(0);
        let mut tensor = HostTensor::try_filled(DType::F32, &[self.pictures.len(), self.len, most, N], 0)?;
        let rows =
            tensor.values_mut::<f32>().as_chunks_mut::<N>().0.chunks_exact_mut((self.len * most).max(1));
        for (row, own) in rows.zip(self.pictures) {
            for (slots, points) in row.chunks_exact_mut(most).zip(list(own)) {
                let padded = points.iter().chain(points.last().into_iter().cycle());
                slots.iter_mut().zip(padded).for_each(|(slot, point)| *slot = *point);
            }
        }
        Ok(Column::Numbers(tensor))
    }

    fn texts<T>(&self, list: fn(&Findings) -> &Vec<T>, write: fn(&T, &mut Vec<u8>)) -> Column {
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for own in self.pictures.iter().map(list) {
            for index in 0..self.len {
                own.get(index).inspect(|item| write(item, &mut bytes));
                bounds.push(bytes.len());
            }
        }
        Column::Texts { shape: vec![self.pictures.len(), self.len], bytes, bounds }
    }
}

/// Padded with 255, or with -1.
fn label_maps(dtype: DType, pictures: &[Findings]) -> Result<HostTensor> {
    let [width, height] = [0, 1].map(|axis| pictures.iter().map(|own| own.size[axis]).max().unwrap_or(1));
    let mut tensor = HostTensor::try_filled(dtype, &[pictures.len(), height, width], u8::MAX)?;
    let stride = width * dtype.size();
    for (map, own) in tensor.bytes_mut().chunks_exact_mut(stride * height).zip(pictures) {
        let rows =
            own.label_map.iter().flat_map(|labels| labels.bytes().chunks_exact(own.size[0] * dtype.size()));
        map.chunks_exact_mut(stride).zip(rows).for_each(|(row, own)| row[..own.len()].copy_from_slice(own));
    }
    Ok(tensor)
}
