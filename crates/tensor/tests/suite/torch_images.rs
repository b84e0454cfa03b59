//! The catalogue's convolutions, pools and resizes, beside PyTorch's.

use tilewright_tensor::{Coordinates, DType, Filter, Padding, Resize, Rounding, Tensor, Window};

use crate::catalogue::Case;

/// For `x [3, 5, 7]` and `r [2, 1031]`. One type that has kernels and one that has none cover each way.
pub fn cases(x: &Tensor, r: &Tensor) -> Vec<Case> {
    let cut = |row: usize, shape: &[usize]| r.at(row).slice(0, ..shape.iter().product::<usize>()).reshape(shape);
    let (image, plain) = (cut(0, &[2, 4, 7, 9]), Window::default());
    let window = |stride: &[usize], dilation: &[usize], padding: &[[usize; 2]]| Window {
        stride: stride.into(),
        dilation: dilation.into(),
        padding: Padding::Explicit(padding.into()),
        ceil: false,
    };
    let exact = vec![
        (
            "~pt(F.conv1d, x, cut(r[1], 2, 5, 3), r[1, :2], 2, 1)",
            x.conv(&cut(1, &[2, 5, 3]), Some(&cut(1, &[2])), 1, &Window::new(2, 1)),
        ),
        ("pt(F.max_pool1d, x * 1.0, 3, 2, 1).astype(x.dtype)", x.max_pool(&[3], &Window::new(2, 1))),
        (
            "pt(lambda x: F.max_pool2d(x, 2, 2, 1, 1, True, True)[1], x[None] * 1.0)",
            x.unsqueeze(0).max_pool_indices(&[2, 2], &Window { ceil: true, ..Window::new(2, 1) }),
        ),
    ];
    match x.dtype() {
        DType::I32 => return exact,
        DType::F32 | DType::F64 => {}
        _ => return Vec::new(),
    }
    let resized = |sizes: &[usize], filter, coordinates| {
        x.unsqueeze(0).resize(sizes, &Resize { filter, coordinates, ..Resize::default() })
    };
    let ceiled = Window { ceil: true, ..Window::new(3, 1) };
    let rest = vec![
        (
            "~pt(F.conv2d, cut(r[0], 2, 4, 7, 9), cut(r[1], 6, 2, 2, 3), r[1, :6], (2, 1), (1, 2), (1, 2), 2)",
            image.conv(&cut(1, &[6, 2, 2, 3]), Some(&cut(1, &[6])), 2, &window(&[2, 1], &[1, 2], &[[1, 1], [2, 2]])),
        ),
        (
            "~pt(F.conv2d, cut(r[0], 2, 4, 7, 9), cut(r[1], 8, 1, 2, 3), padding='same', groups=4)",
            image.conv(&cut(1, &[8, 1, 2, 3]), None, 4, &Window { padding: Padding::SameUpper, ..plain.clone() }),
        ),
        (
            "~pt(F.conv3d, cut(r[0], 1, 2, 4, 5, 6), cut(r[1], 3, 2, 2, 3, 2), None, 2, 1)",
            cut(0, &[1, 2, 4, 5, 6]).conv(&cut(1, &[3, 2, 2, 3, 2]), None, 1, &Window::new(2, 1)),
        ),
        (
            "~pt(F.conv_transpose2d, cut(r[0], 2, 4, 7, 9), cut(r[1], 4, 3, 4, 3), r[1, :6], \
             (3, 2), (4, 1), (2, 1), 2, (1, 2))",
            image.conv_transpose(
                &cut(1, &[4, 3, 4, 3]),
                Some(&cut(1, &[6])),
                2,
                &window(&[3, 2], &[1, 2], &[[4, 4], [1, 1]]),
                &[2, 1],
            ),
        ),
        (
            "~pt(F.conv_transpose1d, x, cut(r[1], 5, 1, 3), None, 1, 1, 0, 5, 2)",
            x.conv_transpose(&cut(1, &[5, 1, 3]), None, 5, &window(&[], &[2], &[[1, 1]]), &[]),
        ),
        (
            "~pt(F.conv_transpose1d, x, cut(r[1], 5, 1, 2), None, 4, groups=5)",
            x.conv_transpose(&cut(1, &[5, 1, 2]), None, 5, &Window::new(4, 0), &[]),
        ),
        ("~pt(F.avg_pool2d, cut(r[0], 2, 4, 7, 9), (4, 3), 3, 1, True, True)", image.avg_pool(&[4, 3], &ceiled, true)),
        (
            "~pt(F.avg_pool2d, cut(r[0], 2, 4, 7, 9), (4, 3), 3, 1, True, False)",
            image.avg_pool(&[4, 3], &ceiled, false),
        ),
        ("~pt(F.lp_pool1d, abs(x), 3, 2, 2)", x.lp_pool(&[2], &Window::new(2, 0), 3.0)),
        (
            "pt(F.interpolate, x[None], (10, 4))",
            resized(&[10, 4], Filter::Nearest(Rounding::Floor), Coordinates::Asymmetric),
        ),
        (
            "~pt(F.interpolate, x[None], (8, 4), mode='bilinear')",
            resized(&[8, 4], Filter::Linear, Coordinates::HalfPixel),
        ),
        (
            "~pt(F.interpolate, x[None], (3, 12), mode='bicubic', align_corners=True)",
            resized(&[3, 12], Filter::Cubic(-0.75), Coordinates::AlignCorners),
        ),
        (
            "~pt(F.interpolate, r[:, :120].reshape(1, 2, 6, 20), (4, 3), mode='bicubic', antialias=True)",
            r.slice(1, ..120).reshape([1, 2, 6, 20]).resize(
                &[4, 3],
                &Resize { filter: Filter::Cubic(-0.5), antialias: true, exclude_outside: true, ..Resize::default() },
            ),
        ),
    ];
    [exact, rest].concat()
}
