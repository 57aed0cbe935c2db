//! Writes GGUF files, valid or not.

use super::Generated;
use super::sample::Owned;
use moe_core::{Dtype, GgmlType};
use std::collections::BTreeMap;
use std::path::Path;

/// The kind of a key's value, and its bytes.
#[derive(Clone)]
pub struct Value(pub u32, pub Vec<u8>);

impl Value {
    pub fn u32(number: usize) -> Self {
        Self(4, (number as u32).to_le_bytes().into())
    }

    pub fn f32(number: f32) -> Self {
        Self(6, number.to_le_bytes().into())
    }

    pub fn text(text: &str) -> Self {
        Self(
            8,
            [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat(),
        )
    }

    /// An array of the kind that the first element has.
    pub fn array(elements: &[Self]) -> Self {
        let mut bytes = elements[0].0.to_le_bytes().to_vec();
        bytes.extend((elements.len() as u64).to_le_bytes());
        bytes.extend(elements.iter().flat_map(|element| &element.1));
        Self(9, bytes)
    }
}

#[derive(Clone)]
pub struct Stored {
    pub type_id: u32,
    /// In weights, outermost first.
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    /// Floats, or blocks of `ggml_type`.
    pub fn new(tensor: Owned, ggml_type: GgmlType) -> Self {
        let ggml_type = match tensor.dtype {
            Dtype::U8 => ggml_type,
            float => float.to_string().parse().expect("a float that ggml has"),
        };
        let view = tensor.view().holding(ggml_type).expect("whole blocks");
        Self {
            type_id: ggml_type.id(),
            shape: view.shape_in_weights(),
            bytes: tensor.bytes,
        }
    }
}

#[derive(Clone)]
pub struct GgufFile {
    pub version: u32,
    /// The alignment, which is not among the keys unless a test puts it there.
    pub alignment: usize,
    pub keys: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Stored>,
}

impl GgufFile {
    /// A generated `qwen3_moe` model whose experts are of this type, as llama.cpp would convert it.
    pub fn of(generated: &Generated, ggml_type: GgmlType) -> Self {
        let usual = |name: &str| &generated.tensors[&format!("model.layers.1.mlp.{name}.weight")];
        let router = usual("gate");
        let [experts, hidden] = router.shape[..] else {
            panic!("a router is a matrix");
        };
        let mut tensors = BTreeMap::from([("ffn_gate_inp".to_owned(), router.clone())]);
        for name in ["gate", "up", "down"] {
            let each = (0..experts).map(|expert| usual(&format!("experts.{expert}.{name}_proj")));
            tensors.insert(format!("ffn_{name}_exps"), Owned::stack(each));
        }
        let stored = |(name, tensor)| {
            (
                format!("blk.1.{name}.weight"),
                Stored::new(tensor, ggml_type),
            )
        };
        let keys = [
            ("general.architecture", Value::text("qwen3moe")),
            ("qwen3moe.block_count", Value::u32(2)),
            ("qwen3moe.embedding_length", Value::u32(hidden)),
            ("qwen3moe.expert_count", Value::u32(experts)),
            (
                "qwen3moe.expert_used_count",
                Value::u32(generated.oracle.routing.top_k),
            ),
        ];
        Self {
            version: 3,
            alignment: 32,
            keys: keys
                .into_iter()
                .map(|(key, value)| (key.into(), value))
                .collect(),
            tensors: tensors.into_iter().map(stored).collect(),
        }
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.keys.insert(key.into(), value);
        self
    }

    /// All that comes before the data, short of its padding.
    pub fn header(&self) -> Vec<u8> {
        let mut bytes = [*b"GGUF", self.version.to_le_bytes()].concat();
        bytes.extend(
            [self.tensors.len(), self.keys.len()]
                .map(usize::to_le_bytes)
                .concat(),
        );
        for (key, Value(kind, value)) in &self.keys {
            bytes.extend([&Value::text(key).1[..], &kind.to_le_bytes(), value].concat());
        }
        let mut offset = 0usize;
        for (name, tensor) in &self.tensors {
            bytes.extend(Value::text(name).1);
            bytes.extend((tensor.shape.len() as u32).to_le_bytes());
            bytes.extend(tensor.shape.iter().rev().flat_map(|len| len.to_le_bytes()));
            bytes.extend(tensor.type_id.to_le_bytes());
            bytes.extend(offset.to_le_bytes());
            offset += tensor.bytes.len().next_multiple_of(self.alignment);
        }
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.header();
        for tensor in self.tensors.values() {
            bytes.resize(bytes.len().next_multiple_of(self.alignment), 0);
            bytes.extend(&tensor.bytes);
        }
        bytes
    }

    pub fn save(&self, path: &Path) {
        std::fs::write(path, self.bytes()).expect("a folder to write to");
    }

    /// A first file with just the keys, and then one for each tensor. Each comes with its name.
    pub fn split(&self, stem: &str) -> Vec<(String, Self)> {
        let count = 1 + self.tensors.len();
        let tensors = [None]
            .into_iter()
            .chain(self.tensors.clone().into_iter().map(Some));
        let part = |(index, tensor): (usize, Option<(String, Stored)>)| {
            let file = Self {
                keys: if index == 0 {
                    self.keys.clone()
                } else {
                    BTreeMap::new()
                },
                tensors: tensor.into_iter().collect(),
                ..*self
            };
            let file = file
                .with("split.no", Value::u32(index))
                .with("split.count", Value::u32(count))
                .with("split.tensors.count", Value::u32(count - 1));
            (format!("{stem}-{:05}-of-{count:05}.gguf", index + 1), file)
        };
        tensors.enumerate().map(part).collect()
    }
}
