//! Pixels, borrowed or read from a file.

use std::io::{Cursor, Read};
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use tilewright_tensor::{ensure, write_whole};

use crate::{Error, Result};

/// Several times what the largest cameras take.
const MAX_PIXELS: u64 = 500_000_000;
const MAX_FILE_BYTES: u64 = 1 << 30;
const JPEG_QUALITY: u8 = 92;

/// Borrowed pixels: rows from the top, each of red, green and blue bytes.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pixels: &'a [u8],
    width: usize,
    height: usize,
    stride: usize,
}

impl<'a> Frame<'a> {
    /// A frame whose rows follow each other without gaps.
    pub fn new(pixels: &'a [u8], width: usize, height: usize) -> Result<Self> {
        let bytes = width.saturating_mul(height).saturating_mul(3);
        ensure!(pixels.len() == bytes, "an RGB frame of {width}x{height} takes {bytes} bytes, not {}", pixels.len());
        Frame::with_stride(pixels, width, height, width.saturating_mul(3))
    }

    /// A frame whose rows start `stride` bytes apart, as cameras and video decoders give them.
    pub fn with_stride(pixels: &'a [u8], width: usize, height: usize, stride: usize) -> Result<Self> {
        let count = (width as u64).saturating_mul(height as u64);
        ensure!((1..=MAX_PIXELS).contains(&count), "a frame has 1 to {MAX_PIXELS} pixels, not {width}x{height}");
        ensure!(stride >= 3 * width, "a row of {width} pixels does not fit in a stride of {stride} bytes");
        let bytes = stride.saturating_mul(height - 1).saturating_add(3 * width);
        ensure!(pixels.len() >= bytes, "this frame takes {bytes} bytes, not {}", pixels.len());
        Ok(Frame { pixels, width, height, stride })
    }

    /// The pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// One row's pixels. It panics past the last row.
    pub fn row(&self, y: usize) -> &'a [[u8; 3]] {
        self.pixels[y * self.stride..][..3 * self.width].as_chunks().0
    }
}

/// A picture as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent.
#[derive(Clone)]
pub struct Photo(pub(super) RgbImage);

impl Photo {
    /// The extensions of the formats that are read, in lower case.
    pub const EXTENSIONS: [&str; 9] = ["jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff"];

    /// Reads a JPEG, PNG, WebP, BMP, GIF or TIFF file, whatever its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Photo> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(&path).and_then(|file| {
            if file.metadata()?.len() > MAX_FILE_BYTES {
                return Err(std::io::Error::other(format!("a photo has at most {} MiB", MAX_FILE_BYTES >> 20)));
            }
            file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)
        });
        read.map_err(|error| Error::file(&path, error))?;
        Photo::decode(&bytes).map_err(|error| Error::file(&path, error))
    }

    /// The same, from a file's bytes.
    pub fn decode(bytes: &[u8]) -> Result<Photo> {
        ensure!(!bytes.is_empty(), "the file is empty");
        ensure!(bytes.get(4..8) != Some(b"ftyp"), "HEIC, AVIF and video are not supported; export it as JPEG");
        let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
        let format = format.ok_or_else(|| Error::invalid("it is not a JPEG, PNG, WebP, BMP, GIF or TIFF image"))?;
        // The decoder would fill in the rest with grey.
        ensure!(format != ImageFormat::Jpeg || is_whole_jpeg(bytes), "the JPEG file is cut off");
        let damaged = |error| Error::invalid(format!("the image cannot be decoded: {error}"));
        let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::default());
        limits.max_alloc = Some(8 * MAX_PIXELS);
        reader.limits(limits);
        let mut decoder = reader.into_decoder().map_err(damaged)?;
        let (width, height) = decoder.dimensions();
        let pixels = u64::from(width) * u64::from(height);
        ensure!((1..=MAX_PIXELS).contains(&pixels), "a photo has 1 to {MAX_PIXELS} pixels, not {width}x{height}");
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        image.apply_orientation(orientation);
        if !image.color().has_alpha() {
            return Ok(Photo(image.into_rgb8()));
        }
        let image = image.into_rgba8();
        Ok(Photo(RgbImage::from_fn(image.width(), image.height(), |x, y| {
            let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
            Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
        })))
    }

    /// Its pixels.
    pub fn frame(&self) -> Frame<'_> {
        let (width, height) = (self.0.width() as usize, self.0.height() as usize);
        Frame { pixels: self.0.as_raw(), width, height, stride: 3 * width }
    }

    /// Writes it as a JPEG file, whole or not at all.
    pub fn save_jpeg(&self, path: impl AsRef<Path>) -> Result<()> {
        Ok(write_whole(path.as_ref(), |file| {
            Ok(JpegEncoder::new_with_quality(file, JPEG_QUALITY).encode_image(&self.0)?)
        })?)
    }
}

impl From<Frame<'_>> for Photo {
    fn from(frame: Frame) -> Photo {
        let pixel = |x: u32, y: u32| Rgb(frame.row(y as usize)[x as usize]);
        Photo(RgbImage::from_fn(frame.width as u32, frame.height as u32, pixel))
    }
}

/// Whether the end marker follows the first scan. A thumbnail's own comes before that, and a phone's video after it.
fn is_whole_jpeg(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match bytes {
            [0xff, 0xda, scan @ ..] => return scan.windows(2).any(|pair| pair == [0xff, 0xd9]),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                bytes.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        };
    }
}
