//! From a file's bytes to pixels.

use std::io::Cursor;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::gamma::Gamma;
use super::{Picture, Size};
use crate::memory::host;
use crate::{Error, Result, bail, ensure};

/// The most that a decoder holds for each pixel: 16-bit RGBA and our copy, or a progressive JPEG's
/// coefficients.
const PEAK_BYTES_A_PIXEL: usize = 11;
const END_OF_JPEG: [u8; 2] = [0xff, 0xd9];

/// How files become pictures.
#[derive(Clone, Copy)]
pub struct Decoding {
    pub is_grey: bool,
    pub obeys_exif: bool,
    pub most_pixels: usize,
}

impl Decoding {
    /// `file` is a JPEG, PNG, WebP or BMP file, or one in base64.
    pub fn decode(&self, file: &[u8]) -> Result<Picture> {
        ensure!(!file.is_empty(), "the file is empty");
        let unwrapped = image::guess_format(file).is_err().then(|| from_base64(file)).flatten();
        let file = unwrapped.as_deref().unwrap_or(file);
        let (mut image, orientation) = match image::guess_format(file) {
            Ok(ImageFormat::Jpeg) => self.jpeg(file)?,
            Ok(format @ (ImageFormat::Png | ImageFormat::WebP | ImageFormat::Bmp)) => {
                self.other(file, format)?
            }
            Ok(format) => bail!("it is a {} file. Send JPEG, PNG, WebP or BMP", name(format)),
            Err(_) => bail!("it is not a JPEG, PNG, WebP or BMP file, nor one in base64"),
        };
        if let Some(orientation) = orientation.filter(|_| self.obeys_exif) {
            image.apply_orientation(orientation);
        }
        let size = [image.width() as usize, image.height() as usize];
        if self.is_grey && !image.color().has_color() {
            return Ok(Picture { size, channels: 1, pixels: image.into_luma8().into_raw() });
        }
        let picture = Picture { size, channels: 3, pixels: image.into_rgb8().into_raw() };
        match self.is_grey.then(|| Gamma::of_png(file)) {
            None => Ok(picture),
            Some(None) => picture.to_grey(),
            Some(Some(gamma)) => gamma.to_grey(&picture),
        }
    }

    fn admit(&self, [width, height]: Size) -> Result<()> {
        let (pixels, most) = (width.saturating_mul(height), self.most_pixels);
        ensure!(pixels > 0, "the picture is {width} x {height}, and so has no pixels");
        ensure!(
            pixels <= most,
            "the picture is {width} x {height}, over the limit of {most} pixels (max_pixels)"
        );
        host::ensure_free(pixels.saturating_mul(PEAK_BYTES_A_PIXEL))
    }

    /// `image` would fill in what is cut off, and has no way to the file's own luma, which OpenCV takes for
    /// grey.
    fn jpeg(&self, file: &[u8]) -> Result<(DynamicImage, Option<Orientation>)> {
        let failed = |cause| match file.ends_with(&END_OF_JPEG) {
            true => damaged(ImageFormat::Jpeg, cause),
            false => Error::invalid(format!("the JPEG file is cut off or damaged: {cause}").trim_end()),
        };
        let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        // Cameras leave stray bytes between headers, which do no harm. Faults in the pixels do.
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
        decoder.decode_headers().map_err(failed)?;
        let (width, height) = decoder.output_dimensions().unwrap_or_default();
        self.admit([width, height])?;
        let is_grey = match decoder.input_colorspace() {
            Some(ColorSpace::Luma) => true,
            Some(ColorSpace::YCbCr) => self.is_grey,
            _ => false,
        };
        let colors = if is_grey { ColorSpace::Luma } else { ColorSpace::RGB };
        decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(colors));
        let pixels = decoder.decode().map_err(failed)?;
        let image = match is_grey {
            true => GrayImage::from_raw(width as u32, height as u32, pixels).map(DynamicImage::from),
            false => RgbImage::from_raw(width as u32, height as u32, pixels).map(DynamicImage::from),
        };
        let image = image.ok_or_else(|| damaged(ImageFormat::Jpeg, "its colours are of an unknown kind"))?;
        Ok((image, decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif))))
    }

    fn other(&self, file: &[u8], format: ImageFormat) -> Result<(DynamicImage, Option<Orientation>)> {
        let failed = |error| match error {
            // Only the end of the data can fail a read from memory.
            ImageError::IoError(_) => Error::invalid(format!("the {} file is cut off", name(format))),
            error => damaged(format, error),
        };
        let mut decoder =
            ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(failed)?;
        let (width, height) = decoder.dimensions();
        self.admit([width as usize, height as usize])?;
        let orientation = decoder.orientation().ok();
        Ok((DynamicImage::from_decoder(decoder).map_err(failed)?, orientation))
    }
}

fn name(format: ImageFormat) -> String {
    format!("{format:?}").to_uppercase()
}

fn damaged(format: ImageFormat, cause: impl ToString) -> Error {
    Error::invalid(format!("the {} file is damaged: {}", name(format), cause.to_string().trim_end()))
}

/// With line breaks, or as a `data:` URL, too.
fn from_base64(text: &[u8]) -> Option<Vec<u8>> {
    let text = match text.starts_with(b"data:") {
        true => text.splitn(2, |&byte| byte == b',').nth(1)?,
        false => text,
    };
    host::ensure_free(2 * text.len()).ok()?;
    let unbroken = || text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect::<Vec<_>>();
    STANDARD.decode(text).or_else(|_| STANDARD.decode(unbroken())).ok()
}
