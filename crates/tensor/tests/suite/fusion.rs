//! What the rules make of common patterns.

use DType::F32;
use tilewright_tensor::{DType, Keep, Rope, Tensor, plan};

fn input(shape: &[usize]) -> Tensor {
    Tensor::placeholder(F32, shape)
}

fn steps(outputs: &[&Tensor]) -> String {
    plan(outputs).unwrap().to_string().trim_end().replace('\n', "; ")
}

#[test]
fn a_softmax_written_out_is_one_step() {
    let x = input(&[8, 100]) * 2.0;
    let weights = (&x - x.max(-1).reshape([8, 1])).exp();
    assert_eq!(steps(&[&(&weights / weights.sum(-1).reshape([8, 1]))]), "reduce [8, 100]");
}

#[test]
fn views_and_broadcasts_cost_no_step() {
    let x = input(&[4, 6, 8]).transpose(0, 1).slice(2, 2..6) + input(&[4]);
    assert_eq!(steps(&[&x.exp()]), "map [6, 4, 4]");
}

#[test]
fn a_norm_moves_into_a_matmul_only_for_few_rows() {
    let layer = |rows| {
        let x = input(&[rows, 64]).rms_norm(&input(&[64]), 1e-5);
        x.linear(&input(&[96, 64])).silu() * x.linear(&input(&[96, 64]))
    };
    assert_eq!(steps(&[&layer(1)]), "matmul [1, 64]+prologue by 2x96+epilogue");
    assert_eq!(steps(&[&layer(32)]), "reduce [32, 64]; matmul [32, 64] by 2x96+epilogue");
}

#[test]
fn a_costly_function_is_not_repeated_by_a_broadcast_or_a_matmul() {
    assert_eq!(steps(&[&(input(&[64]).exp() + input(&[50, 64]))]), "map [64]; map [50, 64]");
    assert_eq!(steps(&[&input(&[1, 64]).exp().linear(&input(&[9, 64]))]), "map [64]; matmul [1, 64] by 1x9");
}

#[test]
fn a_chain_reuses_its_memory() {
    let weight = input(&[64, 64]);
    let chain = (0..50).fold(input(&[16, 64]), |x, _| x.linear(&weight).silu());
    assert_eq!(plan(&[&chain]).unwrap().arena_bytes, 2 * 16 * 64 * 4);
}

#[test]
fn composite_ops_are_one_step() {
    let (x, ids) = (input(&[8, 100]), Tensor::placeholder(DType::I64, [8]));
    for tensor in
        [(&x - x.mean(Keep(-1))) / x.std(Keep(-1), 1), x.logsumexp(-1), x.categorical(-1, 1), x.tril(0).softmax(-1)]
    {
        assert_eq!(steps(&[&tensor]), "reduce [8, 100]");
    }
    assert_eq!(steps(&[&x.take(&ids).gelu()]), "map [8, 100]");
    assert_eq!(steps(&[&x.exp().pad(1, [1, 2], 0)]), "assemble 3 parts");
    let scores = Tensor::einsum("bqhd,bkhd->bhqk", &[input(&[2, 8, 4, 16]), input(&[2, 9, 4, 16])]);
    assert_eq!(steps(&[&scores]), "matmul [2, 4, 8, 16] by 1x9");
}

#[test]
fn rope_has_a_table_only_when_heads_share_it() {
    let rope = Rope::new(16, Default::default());
    assert_eq!(steps(&[&rope.forward(&input(&[1, 9, 16]), 5)]), "map [9, 16]");
    assert_eq!(steps(&[&rope.forward(&input(&[4, 9, 16]), 5)]), "map [9, 2, 16]; map [4, 9, 16]");
}

#[test]
fn attention_stores_its_heads_as_a_projection_reads_them() {
    let heads = input(&[2, 9, 4, 16]).transpose(1, 2);
    let joined = heads.attention(&heads, &heads, &Default::default()).transpose(1, 2).flatten(2, 3);
    let expected = "attention [2, 4, 9, 16] to [2, 4, 9, 16]; matmul [18, 64] by 1x8";
    assert_eq!(steps(&[&joined.linear(&input(&[8, 64]))]), expected);
}

#[test]
fn matmuls_share_equal_left_operands() {
    let x = input(&[32, 64]);
    let [a, b] = [8, 9].map(|n| (&x - 3.0).linear(&input(&[n, 64])));
    assert_eq!(steps(&[&a, &b]), "map [2048]; matmul [32, 64] by 1x8 1x9");
}
