//! The ways to make a quantised weight. All of them do their work when a device first uses it.

use std::sync::Arc;

use tilewright_graph::packed::{Format, SLAB};
use tilewright_graph::{DType, HostBytes, ensure};

use super::packing_of;
use crate::{Device, Tensor, random_key};

/// The values of a source that are held in memory at once.
const RUN: usize = 16 << 20;

impl Tensor {
    /// A quantised weight of `[..., rows, depth]` from its blocks, row after row, as a GGUF file has them. The pages of a
    /// mapped file are released once they have been read.
    #[track_caller]
    pub fn from_blocks(bytes: Arc<dyn HostBytes>, format: Format, shape: impl AsRef<[usize]>) -> Tensor {
        let (shape, [values, size]) = (shape.as_ref(), format.block());
        Tensor::attempt(|| {
            ensure!(Format::BLOCKS.contains(&format), "{format} does not come as blocks: use `from_affine`");
            let (ty, packing) = packing_of(format, shape)?;
            let (wanted, given, pitch) =
                (ty.count() / values * size, bytes.bytes().len(), packing.depth / values * size);
            ensure!(wanted == given, "{shape:?} in {format} takes {wanted} bytes, not {given}");
            Ok(Tensor::pack(format, shape, move |panels| {
                panels.runs(RUN).try_for_each(|run| {
                    let read = panels.rows(&run);
                    panels.fill(run, |rows, panel| {
                        format.rearrange(packing, &bytes.bytes()[rows.start * pitch..rows.end * pitch], panel);
                        Ok(())
                    })?;
                    bytes.release(read.start * pitch..read.end * pitch);
                    Ok(())
                })
            }))
        })
    }

    /// A quantised weight whose values are `scale * code + bias`, as MLX and ONNX store them.
    ///
    /// Each row of `codes`, which are u8 or u32, holds codes of 4 or 8 `bits`, lowest bits first. `scales` and `biases` are
    /// floats of `[..., rows, groups]`, and a group is a multiple of 32 codes.
    #[track_caller]
    pub fn from_affine(codes: &Tensor, scales: &Tensor, biases: &Tensor, bits: usize) -> Tensor {
        Tensor::attempt(|| {
            [codes, scales, biases].iter().try_for_each(|part| part.check())?;
            ensure!(bits == 4 || bits == 8, "affine codes have 4 or 8 bits, not {bits}");
            let (&len, outer) = codes.shape().split_last().unwrap_or((&0, &[]));
            let (depth, groups) =
                (len * 8 * codes.dtype().size() / bits, scales.shape().last().map_or(0, |&size| size));
            let typed = matches!(codes.dtype(), DType::U8 | DType::U32)
                && [scales, biases].iter().all(|x| x.dtype().is_float());
            let shaped = scales.shape() == [outer, &[groups]].concat() && scales.shape() == biases.shape();
            let fits = typed && shaped && groups > 0 && depth > 0 && depth.is_multiple_of(groups);
            ensure!(
                fits,
                "the {bits}-bit codes {codes:?} do not go with the scales {scales:?} and the biases {biases:?}"
            );
            let given = depth / groups;
            ensure!(given.is_multiple_of(SLAB), "affine groups are multiples of {SLAB} values, not {given}");
            // Other groups are split into equal ones of a size that the layout has.
            let (group, dtype) = (1 << given.trailing_zeros().min(8), scales.dtype().promote(biases.dtype()));
            let (codes, factors) = (codes.clone(), [scales.clone(), biases.clone()]);
            Ok(Tensor::pack(Format::Affine { bits, group, dtype }, &[outer, &[depth]].concat(), move |panels| {
                let [scales, biases] =
                    factors.each_ref().map(|x| x.cast(DType::F32).repeat(-1, given / group).to_vec());
                let (bytes, scales, biases, packing) = (codes.to_bytes()?, scales?, biases?, panels.packing);
                panels.fill(0..panels.count(), |rows, panel| {
                    let factors = [&scales, &biases].map(|x| &x[rows.start * depth / group..rows.end * depth / group]);
                    packing.rearrange_affine(&bytes[rows.start * depth * bits / 8..], factors, panel);
                    Ok(())
                })
            }))
        })
    }

    /// These matrices, `[..., rows, depth]`, as a quantised weight. The format's blocks must divide the depth; see
    /// [`Format::for_depth`]. Values that are not finite, or too large for its scales, are an error when it is used.
    ///
    /// ```
    /// # use tilewright_tensor::{Format, Tensor};
    /// let weight = Tensor::uniform([8, 256], 1).quantize(Format::Q4K);
    /// assert_eq!(weight.format(), Some(Format::Q4K));
    /// assert_eq!(Tensor::uniform([256], 2).linear(&weight).to_vec::<f32>()?.len(), 8);
    /// # Ok::<(), tilewright_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn quantize(&self, format: Format) -> Tensor {
        if !self.dtype().is_float() || self.check().is_err() {
            return self.refuse(format!("only floats can be quantised, not {self:?}"));
        } else if self.format() == Some(format) {
            return self.clone();
        }
        let source = self.clone();
        Tensor::pack(format, self.shape(), move |panels| {
            let (packing, depth, cpu) = (panels.packing, panels.packing.depth, Device::cpu()?);
            let all = source.unpack().reshape([source.count() / depth, depth]).to(&cpu)?;
            panels.runs(RUN).try_for_each(|run| {
                let read = panels.rows(&run);
                let values = all.slice(0, read.clone()).cast(DType::F32).to_vec::<f32>()?;
                panels.fill(run, |rows, panel| {
                    let fits =
                        packing.quantize(&values[(rows.start - read.start) * depth..][..rows.len() * depth], panel);
                    ensure!(
                        fits,
                        "{source:?} has values that {format} cannot hold: they are too large, or not numbers"
                    );
                    Ok(())
                })
            })
        })
    }

    /// A quantised weight of random values around zero, with about this standard deviation. It is much faster to make
    /// than by [`Tensor::quantize`].
    #[track_caller]
    pub fn random_packed(format: Format, shape: impl AsRef<[usize]>, deviation: f32, seed: u64) -> Tensor {
        Tensor::pack(format, shape.as_ref(), move |panels| {
            let packing = panels.packing;
            panels.fill(0..panels.count(), |rows, panel| {
                packing.randomize(deviation, bytemuck::cast(random_key(seed, rows.start as u64)), panel);
                Ok(())
            })
        })
    }
}
