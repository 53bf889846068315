//! What Hugging Face's files and GGUF files call each tensor.

/// Tensor names, without `.weight` and the like. From `attention_norm` on they are within a layer.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    pub embedding: &'static str,
    pub head: &'static str,
    pub final_norm: &'static str,
    pub per_layer_table: &'static str,
    pub per_layer_input_projection: &'static str,
    pub per_layer_input_norm: &'static str,
    pub bridge: BridgeNames,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The next three in one, if the file fuses them.
    pub qkv: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    /// In full.
    pub sinks: &'static str,
    pub head_gates: &'static str,
    pub attention_sub_norm: &'static str,
    pub output: &'static str,
    pub post_attention_norm: &'static str,
    pub delta_net: DeltaNetNames,
    pub convolution: ConvolutionNames,
    pub mlp_norm: &'static str,
    pub mlp: MlpNames,
    /// The MLP's gate and up in one, in a family that fuses them.
    pub gate_up: Option<&'static str>,
    pub mlp_sub_norm: &'static str,
    pub experts: ExpertNames,
    pub post_mlp_norm: &'static str,
    pub per_layer_gate: &'static str,
    pub per_layer_projection: &'static str,
    pub per_layer_norm: &'static str,
    /// In full.
    pub scalar: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct BridgeNames {
    /// A multi-token head's.
    pub embedding_norm: &'static str,
    pub state_norm: &'static str,
    pub input: &'static str,
    /// An assistant's, which take no prefix.
    pub assistant_input: &'static str,
    pub assistant_output: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct MlpNames {
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct ConvolutionNames {
    pub input: &'static str,
    pub taps: &'static str,
    pub output: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertNames {
    pub router: &'static str,
    /// In full, as are the next three.
    pub choice_bias: &'static str,
    pub router_scale: &'static str,
    pub expert_scales: &'static str,
    pub shared_gate: &'static str,
    /// Goes before the names below, and before an expert's number if each has its own tensors.
    pub prefix: &'static str,
    pub each: MlpNames,
    /// Tensors that hold all experts, one after the other. They may have gate and up in one.
    pub stacked: MlpNames,
    pub stacked_gate_up: &'static str,
    /// What follows a stacked tensor's name for its weights, and for its biases.
    pub stacked_ends: [&'static str; 2],
    pub shared: MlpNames,
    /// The norms of [`Features::separate_experts`](super::layout::Features::separate_experts).
    pub norm: &'static str,
    pub post_norm: &'static str,
    pub post_mlp_norm: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetNames {
    pub qkv: &'static str,
    pub gate: &'static str,
    pub beta: &'static str,
    pub alpha: &'static str,
    pub convolution: &'static str,
    /// In full, as is the next.
    pub decay_rate: &'static str,
    pub alpha_bias: &'static str,
    pub head_norm: &'static str,
    pub output: &'static str,
}

const fn mlp(gate: &'static str, up: &'static str, down: &'static str) -> MlpNames {
    MlpNames { gate, up, down }
}

impl Names {
    pub const HF: Self = Self {
        embedding: "embed_tokens",
        head: "lm_head",
        final_norm: "norm",
        per_layer_table: "embed_tokens_per_layer",
        per_layer_input_projection: "per_layer_model_projection",
        per_layer_input_norm: "per_layer_projection_norm",
        bridge: BridgeNames {
            embedding_norm: "pre_fc_norm_embedding",
            state_norm: "pre_fc_norm_hidden",
            input: "fc",
            assistant_input: "pre_projection",
            assistant_output: "post_projection",
        },
        layers: "layers",
        attention_norm: "input_layernorm",
        qkv: "self_attn.qkv_proj",
        query: "self_attn.q_proj",
        key: "self_attn.k_proj",
        value: "self_attn.v_proj",
        query_norm: "self_attn.q_norm",
        key_norm: "self_attn.k_norm",
        sinks: "self_attn.sinks",
        head_gates: "self_attn.gate_proj",
        attention_sub_norm: "self_attn.attn_sub_norm",
        output: "self_attn.o_proj",
        post_attention_norm: "post_attention_layernorm",
        delta_net: DeltaNetNames {
            qkv: "linear_attn.in_proj_qkv",
            gate: "linear_attn.in_proj_z",
            beta: "linear_attn.in_proj_b",
            alpha: "linear_attn.in_proj_a",
            convolution: "linear_attn.conv1d",
            decay_rate: "linear_attn.A_log",
            alpha_bias: "linear_attn.dt_bias",
            head_norm: "linear_attn.norm",
            output: "linear_attn.out_proj",
        },
        convolution: ConvolutionNames {
            input: "conv.in_proj",
            taps: "conv.conv",
            output: "conv.out_proj",
        },
        mlp_norm: "post_attention_layernorm",
        mlp: mlp("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        gate_up: None,
        mlp_sub_norm: "mlp.ffn_sub_norm",
        experts: ExpertNames {
            router: "mlp.gate",
            choice_bias: "feed_forward.expert_bias",
            router_scale: "router.scale",
            expert_scales: "router.per_expert_scale",
            shared_gate: "mlp.shared_expert_gate.weight",
            prefix: "mlp.experts.",
            each: mlp("gate_proj", "up_proj", "down_proj"),
            stacked: mlp("gate_proj", "up_proj", "down_proj"),
            stacked_gate_up: "gate_up_proj",
            stacked_ends: ["", "_bias"],
            shared: mlp(
                "mlp.shared_expert.gate_proj",
                "mlp.shared_expert.up_proj",
                "mlp.shared_expert.down_proj",
            ),
            norm: "pre_feedforward_layernorm_2",
            post_norm: "post_feedforward_layernorm_2",
            post_mlp_norm: "post_feedforward_layernorm_1",
        },
        post_mlp_norm: "post_feedforward_layernorm",
        per_layer_gate: "per_layer_input_gate",
        per_layer_projection: "per_layer_projection",
        per_layer_norm: "post_per_layer_input_norm",
        scalar: "layer_scalar",
    };

    pub const LFM: Self = Self {
        final_norm: "embedding_norm",
        attention_norm: "operator_norm",
        post_attention_norm: "post_operator_norm",
        mlp_norm: "ffn_norm",
        mlp: mlp("feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
        experts: ExpertNames {
            router: "feed_forward.gate",
            prefix: "feed_forward.experts.",
            each: mlp("w1", "w3", "w2"),
            ..Self::HF.experts
        },
        post_mlp_norm: "post_ffn_norm",
        ..Self::HF
    };

    pub const GGUF: Self = Self {
        embedding: "token_embd",
        head: "output",
        final_norm: "output_norm",
        per_layer_table: "per_layer_token_embd",
        per_layer_input_projection: "per_layer_model_proj",
        per_layer_input_norm: "per_layer_proj_norm",
        bridge: BridgeNames {
            embedding_norm: "blk.0.nextn.enorm",
            state_norm: "blk.0.nextn.hnorm",
            input: "blk.0.nextn.eh_proj",
            assistant_input: "nextn.pre_projection",
            assistant_output: "nextn.post_projection",
        },
        layers: "blk",
        attention_norm: "attn_norm",
        qkv: "attn_qkv",
        query: "attn_q",
        key: "attn_k",
        value: "attn_v",
        query_norm: "attn_q_norm",
        key_norm: "attn_k_norm",
        sinks: "attn_sinks.weight",
        head_gates: "attn_gate",
        attention_sub_norm: "attn_sub_norm",
        output: "attn_output",
        post_attention_norm: "post_attention_norm",
        delta_net: DeltaNetNames {
            qkv: "attn_qkv",
            gate: "attn_gate",
            beta: "ssm_beta",
            alpha: "ssm_alpha",
            convolution: "ssm_conv1d",
            decay_rate: "ssm_a",
            alpha_bias: "ssm_dt.bias",
            head_norm: "ssm_norm",
            output: "ssm_out",
        },
        convolution: ConvolutionNames {
            input: "shortconv.in_proj",
            taps: "shortconv.conv",
            output: "shortconv.out_proj",
        },
        mlp_norm: "ffn_norm",
        mlp: mlp("ffn_gate", "ffn_up", "ffn_down"),
        gate_up: None,
        mlp_sub_norm: "ffn_sub_norm",
        experts: ExpertNames {
            router: "ffn_gate_inp",
            choice_bias: "exp_probs_b.bias",
            router_scale: "ffn_gate_inp.scale",
            expert_scales: "ffn_down_exps.scale",
            shared_gate: "ffn_gate_inp_shexp.weight",
            prefix: "",
            each: mlp("ffn_gate", "ffn_up", "ffn_down"),
            stacked: mlp("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
            stacked_gate_up: "ffn_gate_up_exps",
            stacked_ends: [".weight", ".bias"],
            shared: mlp("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"),
            norm: "pre_ffw_norm_2",
            post_norm: "post_ffw_norm_2",
            post_mlp_norm: "post_ffw_norm_1",
        },
        post_mlp_norm: "post_ffw_norm",
        per_layer_gate: "inp_gate",
        per_layer_projection: "proj",
        per_layer_norm: "post_norm",
        scalar: "layer_output_scale.weight",
    };
}
