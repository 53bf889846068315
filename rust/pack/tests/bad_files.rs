//! Whatever is done to a file, opening and reading it gives a model or an error.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use citric_checkpoint::Checkpoint;
use citric_formats::CodedRow;
use citric_kernels::Isa;
use citric_pack::{Error, Lookup, Precision, Progress, Request, find_weights, summarize};
use citric_pool::{Pool, Team};
use serde_json::{Value, json};

const WIDTH: usize = 32;

/// Each tensor's GGUF name, its Hugging Face name, and whether it is a matrix.
const TENSORS: [(&str, &str, bool); 11] = [
    ("token_embd", "embed_tokens", true),
    ("output_norm", "norm", false),
    ("blk.0.attn_norm", "layers.0.input_layernorm", false),
    ("blk.0.ffn_norm", "layers.0.post_attention_layernorm", false),
    ("blk.0.attn_q", "layers.0.self_attn.q_proj", true),
    ("blk.0.attn_k", "layers.0.self_attn.k_proj", true),
    ("blk.0.attn_v", "layers.0.self_attn.v_proj", true),
    ("blk.0.attn_output", "layers.0.self_attn.o_proj", true),
    ("blk.0.ffn_gate", "layers.0.mlp.gate_proj", true),
    ("blk.0.ffn_up", "layers.0.mlp.up_proj", true),
    ("blk.0.ffn_down", "layers.0.mlp.down_proj", true),
];

/// A one-layer Llama with Q4_0 matrices, and the length of its header.
fn gguf() -> (Vec<u8>, usize) {
    let long = |value: usize| (value as u64).to_le_bytes().to_vec();
    let word = |value: u32| value.to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let keys = [
        ("general.architecture", 8, text("llama")),
        ("general.alignment", 4, word(32)),
        ("llama.block_count", 4, word(1)),
        ("llama.context_length", 10, long(64)),
        ("llama.embedding_length", 4, word(32)),
        ("llama.feed_forward_length", 4, word(32)),
        ("llama.attention.head_count", 4, word(2)),
        ("llama.attention.layer_norm_rms_epsilon", 6, word(1e-5_f32.to_bits())),
        ("tokenizer.ggml.tokens", 9, [word(8), long(2), text("a"), text("<|im_end|>")].concat()),
    ];
    let mut file = [b"GGUF".into(), word(3), long(TENSORS.len()), long(keys.len())].concat();
    for (key, kind, value) in keys {
        file.extend([text(key), word(kind), value].concat());
    }
    let mut data_bytes = 0;
    for (name, _, is_matrix) in TENSORS {
        let (dimensions, kind, bytes) =
            if is_matrix { (2, 2, 18 * WIDTH) } else { (1, 0, 4 * WIDTH) };
        let shape = [word(dimensions), long(WIDTH).repeat(dimensions as usize)].concat();
        file.extend(
            [text(&format!("{name}.weight")), shape, word(kind), long(data_bytes)].concat(),
        );
        data_bytes += bytes;
    }
    let header_bytes = file.len();
    file.resize(header_bytes.next_multiple_of(32) + data_bytes, 0x21);
    (file, header_bytes)
}

/// The same in BF16.
fn safetensors() -> (Vec<u8>, usize) {
    let (mut header, mut end) = (json!({}), 0);
    for (_, name, is_matrix) in TENSORS {
        let (shape, start) = (vec![WIDTH; if is_matrix { 2 } else { 1 }], end);
        end += 2 * shape.iter().product::<usize>();
        header[format!("model.{name}.weight")] =
            json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = header.to_string();
    let data = (0..end).map(|at| 0x38 + (at % 5) as u8).collect();
    (
        [(header.len() as u64).to_le_bytes().into(), header.clone().into_bytes(), data].concat(),
        8 + header.len(),
    )
}

fn config() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true,
    })
}

/// Does all that loading a model does with a checkpoint.
fn load(path: &Path, team: &Team) -> Result<(), Error> {
    let checkpoint = Checkpoint::open(path)?;
    let (precision, isa) = (Precision::Auto, Isa::from_env().unwrap());
    summarize(&checkpoint, precision, isa)?;
    let request = Request { precision, isa, cache_dir: &path.with_file_name("cache") };
    let progress: &Progress = &|_, _, _| ControlFlow::Continue(());
    let weights = match find_weights(&checkpoint, &request, team, progress)? {
        Lookup::Found(weights) => weights,
        Lookup::Missing(plan) => plan.round(team, progress)?.finish(team)?,
    };
    weights
        .embedding
        .read_floats(weights.embedding.rows() - 1, &mut vec![0.0; weights.embedding.cols()]);
    let read = weights.try_map(|_, matrix| {
        let mut row = CodedRow::new(matrix.format().unwrap(), matrix.cols());
        (0..matrix.rows()).for_each(|index| matrix.read_codes(index, &mut row));
        Ok(())
    });
    read.map(drop)
}

fn survives_damage(name: &str, (file, header_bytes): (Vec<u8>, usize)) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config().to_string()).unwrap();
    let path = folder.path().join(name);
    Pool::new(Some(1)).unwrap().run(|team| {
        let try_load = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            let result = load(&path, team);
            fs::remove_file(&path).unwrap();
            result
        };
        try_load(&file).unwrap();
        for len in (0..header_bytes + 40).chain([file.len() - 1]) {
            let message = try_load(&file[..len]).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
        let mut refused = 0;
        for at in 0..header_bytes {
            for byte in [0, 0xFF, file[at] ^ 1, file[at] ^ 0x20] {
                let mut damaged = file.clone();
                damaged[at] = byte;
                refused += usize::from(try_load(&damaged).is_err());
            }
        }
        assert!(refused > 2 * header_bytes);
    });
}

#[test]
fn a_gguf_file_cut_or_changed_at_any_byte() {
    survives_damage("model.gguf", gguf());
}

#[test]
fn a_gguf_file_that_breaks_the_specification() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let (sound, header_bytes) = gguf();
    let key = sound.windows(17).position(|key| key == b"llama.block_count").unwrap();
    for (at, bytes, cause) in
        [(key, &b"general.alignment"[..], "twice"), (header_bytes - 8, &[1], "not aligned")]
    {
        let mut file = sound.clone();
        file[at..][..bytes.len()].copy_from_slice(bytes);
        fs::write(&path, file).unwrap();
        assert!(Checkpoint::open(&path).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_safetensors_file_cut_or_changed_at_any_byte() {
    survives_damage("model.safetensors", safetensors());
}

#[test]
fn a_config_with_nonsense_under_any_key() {
    const KEYS: &str = "model_type vocab_size hidden_size intermediate_size num_hidden_layers \
        num_attention_heads num_key_value_heads head_dim global_head_dim max_position_embeddings \
        rms_norm_eps rope_theta rope_scaling rope_parameters layer_types per_layer_config \
        num_kv_shared_layers hidden_size_per_layer_input quantization_config hidden_act";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, safetensors().0).unwrap();
    Pool::new(Some(1)).unwrap().run(|team| {
        for key in KEYS.split(' ') {
            let mut try_load = |value: Value| {
                let mut config = config();
                config[key] = value;
                fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
                load(&path, team)
            };
            let extremes = json!([null, 0, 1, 3, 1 << 24, u64::MAX, 1e-300, {}, []]);
            extremes.as_array().unwrap().iter().cloned().map(&mut try_load).for_each(drop);
            for nonsense in [json!(-1), json!("nonsense"), json!([true, true])] {
                assert!(try_load(nonsense.clone()).is_err(), "{key} = {nonsense}");
            }
        }
    });
}

#[test]
fn json_past_the_limits_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let refusal = || Checkpoint::open(&path).unwrap_err().to_string();
    fs::write(&path, safetensors().0).unwrap();
    for (value, cause) in [("[".repeat(200), "recursion"), (" ".repeat(4 << 20), "4 MiB")] {
        fs::write(folder.path().join("config.json"), format!("{{\"a\": {value}")).unwrap();
        assert!(refusal().contains(cause), "{}", refusal());
    }
    fs::write(&path, [&(17_u64 << 20).to_le_bytes()[..], b"{"].concat()).unwrap();
    assert!(refusal().contains("16 MiB"));
}
