//! About how many weights mix the tokens in one layer: attention, or what stands in for it.
//!
//! Only the large projections are counted.

use crate::files::Settings;

/// The numbers of a config.
#[derive(Clone, Copy)]
pub struct Sizes<'a>(pub Settings<'a>);

impl Sizes<'_> {
    /// The first of these that is a positive number.
    fn find(self, keys: &[&str]) -> Option<f64> {
        let mut numbers = keys.iter().filter_map(|key| self.0.get(key)?.as_f64());
        numbers.find(|&number| number > 0.0)
    }

    pub fn or(self, keys: &[&str], default: f64) -> f64 {
        self.find(keys).unwrap_or(default)
    }

    pub fn of(self, keys: &[&str]) -> f64 {
        self.or(keys, 0.0)
    }
}

/// What a layer has first.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Attention,
    /// Linear attention, or a state space.
    Recurrent,
    Convolution,
    /// Just a dense MLP.
    Mlp,
    /// Just experts.
    Experts,
}

impl Kind {
    /// Families list their layers by word, by letter or by number, or give a period.
    pub fn of(sizes: Sizes, layer: usize) -> Self {
        let config = sizes.0;
        let words = config
            .get("layers_block_type")
            .or(config.get("layer_types"));
        let word = words.and_then(|words| words.get(layer)?.as_str());
        let letters = config
            .get("hybrid_override_pattern")
            .and_then(|it| it.as_str());
        match word.or(letters.and_then(|letters| letters.get(layer..=layer))) {
            Some("linear_attention" | "mamba" | "M") => return Self::Recurrent,
            Some("conv") => return Self::Convolution,
            Some("mlp" | "-") => return Self::Mlp,
            Some("moe" | "E") => return Self::Experts,
            Some(_) => return Self::Attention,
            None => {}
        }
        let listed = config.object("linear_attn_config").get("kda_layers");
        let is_recurrent = if let Some(listed) = listed.and_then(|it| it.as_array()) {
            listed.iter().any(|number| number == layer + 1)
        } else if let Some(period) = sizes.find(&["attn_layer_period"]) {
            layer as f64 % period != sizes.of(&["attn_layer_offset"])
        } else {
            let period = sizes.or(&["full_attention_interval", "layer_group_size"], 1.0);
            (layer + 1) as f64 % period != 0.0
        };
        if is_recurrent {
            Self::Recurrent
        } else {
            Self::Attention
        }
    }
}

pub fn weights(sizes: Sizes, kind: Kind, hidden: f64) -> f64 {
    match kind {
        Kind::Attention => attention(sizes, hidden),
        Kind::Recurrent => recurrent(sizes, hidden),
        Kind::Convolution => 4.0 * hidden * hidden,
        Kind::Mlp | Kind::Experts => 0.0,
    }
}

fn attention(sizes: Sizes, hidden: f64) -> f64 {
    let heads = sizes.of(&["num_attention_heads"]);
    let head = sizes.or(&["head_dim"], hidden / heads.max(1.0));
    let value = sizes.or(&["v_head_dim"], head);
    // A projection from the hidden states, which may go through a lower rank.
    let queries = |outputs: f64| match sizes.find(&["q_lora_rank"]) {
        Some(rank) => rank * (hidden + outputs),
        None => hidden * outputs,
    };
    // Sparse attention has an index, with queries of its own.
    let index = sizes.of(&["index_n_heads"]) * sizes.of(&["index_head_dim"]);
    let of_index = sizes.or(&["q_lora_rank"], hidden) * index;

    if let Some(rank) = sizes.find(&["kv_lora_rank"]) {
        // DeepSeek's latent attention.
        let [plain, rotated] = ["qk_nope_head_dim", "qk_rope_head_dim"].map(|key| sizes.of(&[key]));
        let of_keys = hidden * (rank + rotated) + rank * heads * (plain + value);
        return queries(heads * (plain + rotated)) + of_keys + heads * value * hidden + of_index;
    }
    let of_keys = hidden * sizes.or(&["num_key_value_heads"], heads) * (head + value);
    let of_output = match sizes.find(&["o_lora_rank"]) {
        Some(rank) => rank * (heads * value + sizes.of(&["o_groups"]) * hidden),
        None => heads * value * hidden,
    };
    // The Qwens with linear attention have a gate as large as their queries.
    let of_gate = sizes
        .find(&["linear_num_value_heads"])
        .map_or(0.0, |_| hidden * heads * head);
    queries(heads * head) + of_keys + of_output + of_gate + of_index
}

fn recurrent(sizes: Sizes, hidden: f64) -> f64 {
    let product = |first, second| Some(sizes.find(&[first])? * sizes.find(&[second])?);
    let of_kimi = Sizes(sizes.0.object("linear_attn_config"));
    let kimi_width = of_kimi
        .find(&["num_heads"])
        .map(|it| it * of_kimi.of(&["head_dim"]));
    let mamba_width = sizes.find(&["mamba_expand"]).map(|times| times * hidden);

    if let Some(values) = product("linear_num_value_heads", "linear_value_head_dim") {
        // Gated DeltaNet: queries and keys; values, a gate and the output.
        let keys = product("linear_num_key_heads", "linear_key_head_dim").unwrap_or(values);
        hidden * (2.0 * keys + 3.0 * values)
    } else if let Some(width) = product("linear_num_heads", "linear_head_dim").or(kimi_width) {
        // Kimi's delta attention: queries, keys, values and the output.
        4.0 * hidden * width
    } else if let Some(width) = product("mamba_num_heads", "mamba_head_dim").or(mamba_width) {
        // Mamba: values, a gate and the output; and two vectors of state for each group.
        let groups = sizes.or(&["mamba_n_groups", "n_groups"], 1.0);
        hidden * (3.0 * width + 2.0 * groups * sizes.of(&["mamba_d_state", "ssm_state_size"]))
    } else {
        // Lightning attention: queries, keys, values, a gate and the output.
        5.0 * hidden * product("num_attention_heads", "head_dim").unwrap_or(hidden)
    }
}
