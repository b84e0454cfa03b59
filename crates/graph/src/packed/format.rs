//! The block formats of files, each described once.

use std::fmt;
use std::str::FromStr;

use super::layout::{MAX_SPAN, for_each_quad, stored};
use super::{Layout, Levels, Packing, Record, SLAB};
use crate::{DType, Error, Result, ensure};

/// How a quantised weight is stored. All but the last are the block formats of GGUF files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Format {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    /// `scale * code + bias`, as MLX and ONNX have it: codes of 4 or 8 bits, and a scale and a bias of `dtype` for each
    /// 32, 64, 128 or 256 of them.
    Affine {
        bits: usize,
        group: usize,
        dtype: DType,
    },
}

/// Some bits of every code of a block. From byte `at`, each `run` bytes hold a part of `run` codes in their lowest bits,
/// of the next `run` codes in the bits above, and so on.
#[derive(Clone, Copy)]
struct Plane {
    at: usize,
    run: usize,
}

/// A group's scale and minimum, as multiples of the block's.
type Nested = fn(&[u8], usize) -> [i8; 2];

#[derive(Clone, Copy)]
struct Block {
    format: Format,
    name: &'static str,
    bytes: usize,
    layout: Layout,
    /// Where its f16 scale is, with the minimum after it.
    scale_at: usize,
    /// The low and the high part of its codes; see [`Layout::parts`].
    planes: [Plane; 2],
    nested: Option<Nested>,
}

const fn block(format: Format, name: &'static str, bytes: usize, bits: usize, low: [usize; 2]) -> Block {
    let levels = Levels::Offset(1 << (bits - 1));
    let layout = Layout { bits, levels, group: SLAB, scale: DType::F16, has_minimum: false };
    Block { format, name, bytes, layout, scale_at: 0, planes: [Plane { at: low[0], run: low[1] }; 2], nested: None }
}

impl Block {
    const fn high(mut self, at: usize, run: usize) -> Block {
        self.planes[1] = Plane { at, run };
        self
    }

    const fn with_minimum(mut self) -> Block {
        (self.layout.levels, self.layout.has_minimum) = (Levels::Offset(0), true);
        self
    }

    const fn with_table(mut self) -> Block {
        self.layout.levels = Levels::Table;
        self
    }

    const fn nested(mut self, scale_at: usize, group: usize, scales: Nested) -> Block {
        (self.scale_at, self.layout.group, self.layout.scale, self.nested) = (scale_at, group, DType::I8, Some(scales));
        self
    }
}

/// Eight scales and minima of six bits, in the twelve bytes after the block's own.
fn six_bit_scales(b: &[u8], g: usize) -> [i8; 2] {
    let (low, high) = (|which: usize| b[8 + g] >> (4 * which) & 15, |which: usize| b[g + 4 * which] >> 6 << 4);
    [0, 1].map(|which| if g < 4 { b[4 + g + 4 * which] & 63 } else { low(which) | high(which) } as i8)
}

/// Nested minima are subtracted, and the codes of Q8_0 are signed.
const BLOCKS: [Block; 12] = [
    block(Format::Q8_0, "q8_0", 34, 8, [2, 32]),
    block(Format::Q4_0, "q4_0", 18, 4, [2, 16]),
    block(Format::Q4_1, "q4_1", 20, 4, [4, 16]).with_minimum(),
    block(Format::Q5_0, "q5_0", 22, 5, [6, 16]).high(2, 1),
    block(Format::Q5_1, "q5_1", 24, 5, [8, 16]).high(4, 1).with_minimum(),
    block(Format::Q2K, "q2_k", 84, 2, [16, 32])
        .with_minimum()
        .nested(80, 16, |b, g| [b[g] & 15, b[g] >> 4].map(|x| x as i8)),
    block(Format::Q3K, "q3_k", 110, 3, [32, 32]).high(0, 32).nested(108, 16, |b, g| {
        [(b[96 + g % 8] >> (g / 8 * 4) & 15 | (b[104 + g % 4] >> (g / 4 * 2) & 3) << 4) as i8 - 32, 0]
    }),
    block(Format::Q4K, "q4_k", 144, 4, [16, 32]).with_minimum().nested(0, 32, six_bit_scales),
    block(Format::Q5K, "q5_k", 176, 5, [48, 32]).high(16, 32).with_minimum().nested(0, 32, six_bit_scales),
    block(Format::Q6K, "q6_k", 210, 6, [0, 64]).high(128, 32).nested(208, 16, |b, g| [b[192 + g] as i8, 0]),
    block(Format::Iq4Nl, "iq4_nl", 18, 4, [2, 16]).with_table(),
    block(Format::Iq4Xs, "iq4_xs", 136, 4, [8, 16]).with_table().nested(0, 32, |b, g| {
        [(b[4 + g / 2] >> (g % 2 * 4) & 15 | (b[2 + g / 4] >> (g % 4 * 2) & 3) << 4) as i8 - 32, 0]
    }),
];

impl Plane {
    /// The parts, `width` bits wide, of the four codes from the `first`th.
    #[inline(always)]
    fn quad(self, bytes: &[u8], width: usize, first: usize) -> u32 {
        let (per_byte, mask) = (8 / width, (1 << width) - 1);
        let place = |code: usize| {
            (self.at + code / (self.run * per_byte) * self.run + code % self.run, code / self.run % per_byte * width)
        };
        if self.run >= 4 || width == 8 {
            let (at, shift) = place(first);
            return bytemuck::pod_read_unaligned::<u32>(&bytes[at..at + 4]) >> shift & (mask * 0x0101_0101);
        }
        if (self.run, width) == (1, 1) {
            // The product moves each of four bits to a byte of its own.
            return ((u32::from(bytes[place(first).0]) >> place(first).1 & 15) * 0x0020_4081) & 0x0101_0101;
        }
        (0..4).fold(0, |quad, i| quad | (u32::from(bytes[place(first + i).0]) >> place(first + i).1 & mask) << (8 * i))
    }
}

impl Block {
    #[inline(always)]
    fn read(&self, bytes: &[u8], record: &mut Record) {
        let (layout, [low, high]) = (self.layout, Layout::parts(self.layout.bits));
        for which in 0..layout.factors() {
            let own = u32::from(bytemuck::pod_read_unaligned::<u16>(&bytes[self.scale_at + 2 * which..][..2]));
            (record.outer[which], record.scales[0][which]) = (own ^ (which as u32) << 15, own);
        }
        if let Some(nested) = self.nested {
            for (group, scales) in record.scales[..layout.span() / layout.group].iter_mut().enumerate() {
                *scales = nested(bytes, group).map(|multiple| (multiple as u8).into());
            }
        }
        for (slab, quads) in record.quads[..layout.span() / 4].as_chunks_mut::<8>().0.iter_mut().enumerate() {
            for_each_quad(
                #[inline(always)]
                |index| {
                    let (first, quad) = (slab * SLAB + 4 * index, &mut quads[index]);
                    *quad = self.planes[0].quad(bytes, low, first) ^ if low == 8 { 0x8080_8080 } else { 0 };
                    if high > 0 {
                        *quad |= self.planes[1].quad(bytes, high, first) << low;
                    }
                },
            );
        }
    }
}

/// Compiled for each format, so that its description becomes constants.
fn rearrange<const FORMAT: usize>(packing: Packing, rows: &[u8], panel: &mut [u8]) {
    let block = const { &BLOCKS[FORMAT] };
    let pitch = packing.depth / block.layout.span() * block.bytes;
    Packing { layout: block.layout, ..packing }.fill(
        rows.len() / pitch,
        panel,
        #[inline(always)]
        |row, index, record| block.read(&rows[row * pitch + index * block.bytes..][..block.bytes], record),
    );
}

impl Format {
    /// The block formats of GGUF files.
    pub const BLOCKS: [Format; 12] = {
        let (mut formats, mut index) = ([Format::Q8_0; 12], 0);
        while index < formats.len() {
            formats[index] = BLOCKS[index].format;
            index += 1;
        }
        formats
    };

    fn index(self) -> Option<usize> {
        Format::BLOCKS.iter().position(|&format| format == self)
    }

    /// How devices hold it.
    pub fn layout(self) -> Result<Layout> {
        let Format::Affine { bits, group, dtype } = self else {
            return Ok(BLOCKS[self.index().expect("every block format is described")].layout);
        };
        ensure!(bits == 4 || bits == 8, "affine codes have 4 or 8 bits, not {bits}");
        let fits = group.is_power_of_two() && (SLAB..=MAX_SPAN).contains(&group);
        ensure!(fits, "affine groups have 32, 64, 128 or 256 values, not {group}");
        ensure!(dtype.computed() == DType::F32, "affine scales are f32, f16 or bf16, not {dtype}");
        Ok(Layout { bits, levels: Levels::Offset(0), group, scale: dtype, has_minimum: true })
    }

    /// The values in a block of a file, and its bytes.
    pub fn block(self) -> [usize; 2] {
        match (self, self.index()) {
            (Format::Affine { bits, group, dtype }, _) => [group, group.saturating_mul(bits) / 8 + 2 * dtype.size()],
            (_, index) => index.map_or([1, 0], |index| [BLOCKS[index].layout.span(), BLOCKS[index].bytes]),
        }
    }

    /// This format if its blocks divide rows of `depth` values; or else one of blocks of 32 that is no coarser, if those do.
    pub fn for_depth(self, depth: usize) -> Option<Format> {
        let narrow = match self {
            Format::Q2K | Format::Q3K | Format::Iq4Xs => Format::Iq4Nl,
            Format::Q4K => Format::Q5_0,
            Format::Q5K => Format::Q5_1,
            Format::Q6K => Format::Q8_0,
            Format::Affine { bits, dtype, .. } => Format::Affine { bits, group: SLAB, dtype },
            other => other,
        };
        [self, narrow].into_iter().find(|format| depth > 0 && depth.is_multiple_of(format.block()[0]))
    }

    /// The memory that matrices of this shape, `[..., rows, depth]`, take on a device; 0 if they cannot have this format.
    pub fn stored_bytes(self, shape: &[usize]) -> usize {
        let Some((batch, &[rows, depth])) = shape.split_last_chunk() else { return 0 };
        let Ok(packing) = self.layout().and_then(|layout| Packing::new(layout, rows, depth)) else { return 0 };
        let records = [packing.panels(), depth / packing.layout.span()];
        batch.iter().chain(&records).fold(packing.layout.record_bytes(), |bytes, &size| bytes.saturating_mul(size))
    }

    /// Fills a panel from whole rows of a file's blocks. The format is one of [`Format::BLOCKS`].
    pub fn rearrange(self, packing: Packing, rows: &[u8], panel: &mut [u8]) {
        macro_rules! each {
            ($($index:literal)*) => { [$(rearrange::<$index>),*] };
        }
        let compiled: [_; BLOCKS.len()] = each!(0 1 2 3 4 5 6 7 8 9 10 11);
        compiled[self.index().expect("only block formats come as blocks")](packing, rows, panel)
    }
}

impl Packing {
    /// Fills a panel from whole rows of affine codes, lowest bits first, and their scales and biases.
    pub fn rearrange_affine(self, codes: &[u8], factors: [&[f32]; 2], panel: &mut [u8]) {
        let (Layout { bits, group, scale, .. }, plane) = (self.layout, Plane { at: 0, run: 1 });
        let groups = self.depth / group;
        self.fill(factors[0].len() / groups, panel, |row, index, record| {
            let bytes = &codes[(row * groups + index) * group * bits / 8..];
            record.scales[0] = factors.map(|values| stored(scale, values[row * groups + index]));
            for (index, quad) in record.quads[..group / 4].iter_mut().enumerate() {
                *quad = if bits == 8 { plane.quad(bytes, 8, 4 * index) } else { plane.quad(bytes, 4, 4 * index) };
            }
        });
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Format::Affine { bits, group, .. } => write!(f, "affine {bits}-bit in groups of {group}"),
            _ => f.write_str(self.index().map_or("", |index| BLOCKS[index].name)),
        }
    }
}

/// A block format's name, such as `q4_k`, in either case.
impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Format> {
        let found = BLOCKS.iter().find(|block| block.name.eq_ignore_ascii_case(name));
        found.map(|block| block.format).ok_or_else(|| {
            Error::Invalid(format!("`{name}` is not a block format: use {}", BLOCKS.map(|block| block.name).join(", ")))
        })
    }
}
