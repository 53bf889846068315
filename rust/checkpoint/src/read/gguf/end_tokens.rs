//! The tokens at which a reply ends. They are those at which llama.cpp ends one.

use serde_json::Value;

use crate::Result;
use crate::read::fields::{Fields, TOKENS};

/// Tokens that end a turn or a text. Files often name only one of theirs.
pub const END_TOKENS: [&str; 24] = [
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
];

/// The keys that name an end token, each with the spellings to look for if the file lacks it.
/// The last three are a code model's padding, and its marks for a new repository or file.
const NAMED: [(&str, &[&str]); 6] = [
    ("eos_token_id", &[]),
    ("eot_token_id", &[]),
    ("eom_token_id", &[]),
    ("fim_pad_token_id", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep_token_id", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep_token_id", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

const SENTENCEPIECE_EOS: u32 = 2;

/// `tokenizer` holds the keys under `tokenizer.ggml.`.
pub fn read(tokenizer: Fields) -> Result<Vec<u32>> {
    let (mut ends, mut spellings) = (Vec::new(), END_TOKENS.to_vec());
    for (key, otherwise) in NAMED {
        match tokenizer.optional(key, TOKENS)? {
            Some(ids) => ends.extend(ids),
            None => spellings.extend(otherwise),
        }
    }
    let is_sentencepiece = tokenizer.value("model").is_some_and(|model| model == "llama");
    if is_sentencepiece && tokenizer.value("eos_token_id").is_none() {
        ends.push(SENTENCEPIECE_EOS);
    }

    let tokens = tokenizer.value("tokens").and_then(Value::as_array).into_iter().flatten();
    let found: Vec<(&str, u32)> = tokens
        .zip(0..)
        .filter_map(|(token, id)| Some((token.as_str()?, id)))
        .filter(|(token, _)| spellings.contains(token))
        .collect();
    let has = |spelling: &str| found.iter().any(|&(token, _)| token == spelling);
    let has_other_meaning = |token: &str| match token {
        // In Gemma 4 it is an HTML tag.
        "</s>" => has("<|tool_response>"),
        // In OpenAI's Harmony format it ends one message of several.
        "<|end|>" => has("<|call|>") || has("<|calls|>"),
        _ => false,
    };
    ends.extend(found.iter().filter(|(token, _)| !has_other_meaning(token)).map(|&(_, id)| id));
    Ok(ends)
}
