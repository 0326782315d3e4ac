//! Draws what a pipeline has found onto its picture.

use std::io::BufWriter;
use std::path::Path;

use image::{ImageFormat, RgbImage};
use rustops::pipeline::Findings;
use rustops::pipeline::geometry::{Point, edges, line};
use rustops::pipeline::picture::{Color, Picture};
use rustops::{Error, Result, ensure};

use crate::cli::output::{unwritable, write_file};

/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLORS: [Color; 7] = [
    [230, 159, 0],
    [86, 180, 233],
    [0, 158, 115],
    [240, 228, 66],
    [0, 114, 178],
    [213, 94, 0],
    [204, 121, 167],
];
/// Keypoints with lower scores are guesses.
const LEAST_KEYPOINT_SCORE: f32 = 0.3;

pub fn draw(picture: &Picture, found: &Findings, path: &Path) -> Result<()> {
    ensure!(ImageFormat::from_path(path).ok() == Some(ImageFormat::Png), "--draw writes a .png file");
    let [width, height] = picture.size().map(|side| side as u32);
    let image = RgbImage::from_raw(width, height, picture.pixels().to_vec());
    let mut canvas = Canvas(image.ok_or_else(|| Error::internal("the picture is not RGB"))?);
    let color = |label: i32| COLORS[label.rem_euclid(COLORS.len() as i32) as usize];
    let color_of = |index: usize| color(found.labels.get(index).copied().unwrap_or(index as i32));

    canvas
        .0
        .pixels_mut()
        .zip(found.pixel_labels())
        .for_each(|(pixel, label)| tint(&mut pixel.0, color(label)));
    for (index, mask) in found.masks.iter().enumerate() {
        for at in mask.covered().flatten() {
            let (x, y) = (at / height as usize, at % height as usize);
            tint(&mut canvas.0.get_pixel_mut(x as u32, y as u32).0, color_of(index));
        }
    }
    for (index, &[left, top, right, bottom]) in found.boxes.iter().enumerate() {
        canvas.outline(&[[left, top], [right, top], [right, bottom], [left, bottom]], color_of(index));
    }
    for (index, quad) in found.quads.iter().enumerate() {
        canvas.outline(found.polygons.get(index).map_or(&quad[..], Vec::as_slice), color_of(index));
    }
    for (index, points) in found.keypoints.iter().enumerate() {
        for &[x, y, _] in points.iter().filter(|point| point[2] >= LEAST_KEYPOINT_SCORE) {
            canvas.dot([x as i32, y as i32], 3 * canvas.pen(), color_of(index));
        }
    }
    write_file(path, |file| {
        canvas.0.write_to(&mut BufWriter::new(file), ImageFormat::Png).map_err(unwritable(path))
    })
}

fn tint(pixel: &mut Color, color: Color) {
    *pixel = std::array::from_fn(|channel| pixel[channel].midpoint(color[channel]));
}

struct Canvas(RgbImage);

impl Canvas {
    /// The width of a line.
    fn pen(&self) -> i32 {
        2 + self.0.width().max(self.0.height()) as i32 / 1000
    }

    fn dot(&mut self, center: [i32; 2], width: i32, color: Color) {
        let [across, down] =
            center.map(|at| at.saturating_sub(width / 2)..at.saturating_add(width - width / 2));
        for (x, y) in across.flat_map(|x| down.clone().map(move |y| (x as u32, y as u32))) {
            self.0.get_pixel_mut_checked(x, y).into_iter().for_each(|pixel| pixel.0 = color);
        }
    }

    fn outline(&mut self, corners: &[Point], color: Color) {
        // A line from far outside would take long to draw.
        let reach = 2.0 * self.0.width().max(self.0.height()) as f32;
        let corners: Vec<_> =
            corners.iter().map(|corner| corner.map(|at| at.clamp(-reach, reach) as i32)).collect();
        edges(&corners)
            .flat_map(|(from, to)| line(from, to))
            .for_each(|pixel| self.dot(pixel, self.pen(), color));
    }
}
