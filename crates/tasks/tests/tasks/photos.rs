use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use tilewright_tasks::{Frame, Photo};

use crate::assert_refused;

fn encode(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn pixels(bytes: &[u8]) -> Vec<Vec<[u8; 3]>> {
    let photo = Photo::decode(bytes).unwrap();
    (0..photo.frame().height()).map(|y| photo.frame().row(y).to_vec()).collect()
}

/// 32 by 16, white in the top left quarter, with this EXIF orientation.
fn jpeg(orientation: u8) -> Vec<u8> {
    let image = RgbImage::from_fn(32, 16, |x, y| Rgb([if x < 16 && y < 8 { 255 } else { 0 }; 3]));
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 100);
    // The markers at the end stand for a thumbnail's.
    let exif = [b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0", &[orientation][..], &[0; 6], b"\xff\xda\xff\xd9"];
    encoder.set_exif_metadata(exif.concat()).unwrap();
    encoder.encode_image(&image).unwrap();
    bytes
}

#[test]
fn every_way_of_saving_a_picture_gives_its_pixels() {
    let grey = DynamicImage::from(RgbImage::from_fn(5, 3, |x, y| Rgb([(50 * x + 20 * y) as u8; 3])));
    let colour = DynamicImage::from(RgbImage::from_fn(5, 3, |x, y| Rgb([60 * x as u8, 100 * y as u8, 7])));
    let want = |image: &DynamicImage| {
        Vec::from_iter(image.to_rgb8().rows().map(|row| Vec::from_iter(row.map(|pixel| pixel.0))))
    };
    for saved in
        [grey.to_luma8().into(), grey.to_luma16().into(), grey.to_luma_alpha8().into(), grey.to_luma_alpha16().into()]
    {
        assert_eq!(pixels(&encode(&saved, ImageFormat::Png)), want(&grey));
    }
    for saved in [colour.to_rgb16().into(), colour.to_rgba8().into(), colour.to_rgba16().into()] {
        assert_eq!(pixels(&encode(&saved, ImageFormat::Png)), want(&colour));
    }
    for format in [ImageFormat::Bmp, ImageFormat::Tiff, ImageFormat::WebP, ImageFormat::Gif] {
        assert_eq!(pixels(&encode(&colour, format)), want(&colour), "{format:?}");
    }
    let clear = RgbaImage::from_fn(3, 1, |x, _| Rgba([0, 100, 255, [0, 51, 255][x as usize]]));
    assert_eq!(pixels(&encode(&clear.into(), ImageFormat::Png)), [[[255; 3], [204, 224, 255], [0, 100, 255]]]);
}

#[test]
fn a_photo_is_turned_as_its_exif_says() {
    // Whether the white quarter is on the right, and at the bottom.
    let corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0), (1, 0), (1, 1), (0, 1)];
    for (orientation, (right, bottom)) in (1..).zip(corners) {
        let rows = pixels(&jpeg(orientation));
        let (width, height) = if orientation > 4 { (16, 32) } else { (32, 16) };
        assert_eq!((rows[0].len(), rows.len()), (width, height));
        assert!(rows[bottom * (height - 1)][right * (width - 1)][0] > 250, "orientation {orientation}");
    }
}

#[test]
fn what_is_not_a_whole_photo_says_so() {
    let (whole, png) = (jpeg(1), encode(&RgbImage::new(40, 40).into(), ImageFormat::Png));
    assert_eq!(pixels(&[&whole[..], b"a phone's video \xff\xda"].concat()), pixels(&whole));
    (3..whole.len()).for_each(|len| assert_refused(Photo::decode(&whole[..len]), "cut off"));
    let mut huge = encode(&RgbImage::new(1, 1).into(), ImageFormat::Bmp);
    huge[18..26].copy_from_slice(&[30_000u32.to_le_bytes(); 2].concat());
    let files: [(&[u8], _); 5] = [
        (&png[..png.len() - 20], "cannot be decoded"),
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (&huge, "not 30000x30000"),
    ];
    files.into_iter().for_each(|(bytes, want)| assert_refused(Photo::decode(bytes), want));
    assert_refused(Photo::open("nowhere.jpg"), "nowhere.jpg: ");
    assert_refused(Frame::new(&[0; 16], 2, 2), "takes 12 bytes, not 16");
    assert_refused(Frame::new(&[], 0, 2), "not 0x2");
    assert_refused(Frame::new(&[], usize::MAX, usize::MAX), "frame");
    assert_refused(Frame::with_stride(&[0; 13], 2, 2, 8), "takes 14 bytes, not 13");
}
