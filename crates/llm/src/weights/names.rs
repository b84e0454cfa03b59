//! What each kind of file calls a decoder's parts.

/// A part that has a weight, and perhaps a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Embedding,
    Positions,
    Norm,
    Output,
    AttentionNorm,
    Q,
    K,
    V,
    QNorm,
    KNorm,
    O,
    AttentionResultNorm,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
    FeedForwardResultNorm,
    Router,
    /// The same three for all of a layer's experts.
    Gates,
    Ups,
    Downs,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    Usual,
    /// Its second norm's usual name belongs to another.
    Gemma,
    Gpt2,
    Gguf,
}

impl Part {
    pub fn is_norm(self) -> bool {
        use Part::*;
        matches!(
            self,
            Norm | AttentionNorm | QNorm | KNorm | AttentionResultNorm | FeedForwardNorm | FeedForwardResultNorm
        )
    }

    /// Whether it is a matrix that every token is multiplied by within a layer, a router aside.
    pub fn is_projection(self) -> bool {
        use Part::*;
        matches!(self, Q | K | V | O | Gate | Up | Down | Gates | Ups | Downs)
    }
}

impl Naming {
    /// A part's own name, without the model's prefix and the last word.
    pub fn name(self, part: Part, layer: usize) -> String {
        let names = match part {
            Part::Embedding => return self.pick(["embed_tokens", "wte", "token_embd"]).into(),
            Part::Positions => return self.pick(["embed_positions", "wpe", "position_embd"]).into(),
            Part::Norm => return self.pick(["norm", "ln_f", "output_norm"]).into(),
            Part::Output => return self.pick(["lm_head", "lm_head", "output"]).into(),
            Part::AttentionNorm => ["input_layernorm", "ln_1", "attn_norm"],
            Part::Q => ["self_attn.q_proj", "attn.c_attn", "attn_q"],
            Part::K => ["self_attn.k_proj", "attn.c_attn", "attn_k"],
            Part::V => ["self_attn.v_proj", "attn.c_attn", "attn_v"],
            Part::QNorm => ["self_attn.q_norm", "", "attn_q_norm"],
            Part::KNorm => ["self_attn.k_norm", "", "attn_k_norm"],
            Part::O => ["self_attn.o_proj", "attn.c_proj", "attn_output"],
            Part::AttentionResultNorm => ["post_attention_layernorm", "", "post_attention_norm"],
            Part::FeedForwardNorm if self == Naming::Gemma => ["pre_feedforward_layernorm"; 3],
            Part::FeedForwardNorm => ["post_attention_layernorm", "ln_2", "ffn_norm"],
            Part::Gate => ["mlp.gate_proj", "", "ffn_gate"],
            Part::Up => ["mlp.up_proj", "mlp.c_fc", "ffn_up"],
            Part::Down => ["mlp.down_proj", "mlp.c_proj", "ffn_down"],
            Part::FeedForwardResultNorm => ["post_feedforward_layernorm", "", "post_ffw_norm"],
            Part::Router => ["mlp.gate", "", "ffn_gate_inp"],
            Part::Gates => ["mlp.switch_mlp.gate_proj", "", "ffn_gate_exps"],
            Part::Ups => ["mlp.switch_mlp.up_proj", "", "ffn_up_exps"],
            Part::Downs => ["mlp.switch_mlp.down_proj", "", "ffn_down_exps"],
        };
        self.in_layer(layer, names)
    }

    /// The matrix of which the part may be some rows.
    pub fn fused_name(self, part: Part, layer: usize) -> Option<String> {
        let names = match part {
            Part::Q | Part::K | Part::V => ["self_attn.qkv_proj", "attn.c_attn", "attn_qkv"],
            Part::Gate | Part::Up => ["mlp.gate_up_proj", "", "ffn_up"],
            Part::Gates | Part::Ups => ["mlp.experts.gate_up_proj", "", "ffn_gate_up_exps"],
            Part::Downs => ["mlp.experts.down_proj", "", ""],
            _ => return None,
        };
        Some(self.in_layer(layer, names))
    }

    /// One expert's share of a part, where each has its own tensor.
    pub fn expert_name(self, part: Part, layer: usize, expert: usize) -> String {
        self.name(part, layer).replace("switch_mlp", &format!("experts.{expert}"))
    }

    fn in_layer(self, layer: usize, names: [&str; 3]) -> String {
        format!("{}.{layer}.{}", self.pick(["layers", "h", "blk"]), self.pick(names))
    }

    fn pick(self, [usual, gpt2, gguf]: [&str; 3]) -> &str {
        match self {
            Naming::Usual | Naming::Gemma => usual,
            Naming::Gpt2 => gpt2,
            Naming::Gguf => gguf,
        }
    }
}
