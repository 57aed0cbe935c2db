//! A JSON object that says something of each tensor: a safetensors header, or an index's
//! `weight_map`.

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use std::borrow::Cow;
use std::marker::PhantomData;

/// The object's members by name, without its metadata.
///
/// serde's maps cannot serve: they keep the last of two tensors of one name.
pub(super) struct Listing<T>(pub Vec<(String, T)>);

/// A string that is not copied yet. A million of them are far quicker to search and free if copied
/// in sorted order.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Listing<T> {
    fn deserialize<D: Deserializer<'de>>(object: D) -> Result<Self, D::Error> {
        object.deserialize_map(ListingVisitor(PhantomData))
    }
}

struct ListingVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListingVisitor<T> {
    type Value = Listing<T>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Listing<T>, M::Error> {
        let mut entries: Vec<(Cow<str>, T)> = Vec::new();
        while let Some(Text(name)) = map.next_key()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let entry = map
                .next_value()
                .map_err(|cause| Error::custom(format_args!("{name}: {cause}")))?;
            entries.push((name, entry));
        }
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        match entries.array_windows().find(|[a, b]| a.0 == b.0) {
            Some([(name, _), _]) => {
                Err(Error::custom(format_args!("tensor {name} is listed twice")))
            }
            None => Ok(Listing(
                entries
                    .into_iter()
                    .map(|(name, entry)| (name.into_owned(), entry))
                    .collect(),
            )),
        }
    }
}
