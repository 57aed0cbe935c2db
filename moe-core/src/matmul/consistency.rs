//! The one check that a backend's reading of a projection leaves nothing out, and contradicts nothing that
//! is stated. It follows every `Backend::read`, so it holds for a backend that is used alone too.

use super::KernelTable;
use crate::base::{Error, Result};
use crate::format::{StoredMatrix, View};
use crate::tensor::{Packing, Role};

/// `has_factors_from` is the role of the tensor that multiplies all weights, if one does.
pub(super) fn check(
    view: &View,
    table: &KernelTable,
    stored: &StoredMatrix,
    has_factors_from: Option<Role>,
) -> Result<()> {
    require_settings_to_fit(view, table, stored.views[0].bits())?;
    let is_used = |role: Role| match role {
        // Zero points and group indices can say no more than that there are none, or that the groups are in order.
        Role::Zeros if view.stated.zero_point == Some(false) => true,
        // GPTQ's are always read. If they are all in the middle of their range, nothing is kept of them.
        Role::Zeros if matches!(view.stated.packing, Packing::GptqV1 | Packing::GptqV2) => true,
        Role::GroupIndex => stored.has_read_groups,
        _ => stored.roles.contains(&role) || has_factors_from == Some(role),
    };
    let usual = [
        (Role::Scales, view.scales),
        (Role::Zeros, view.zeros),
        (Role::GroupIndex, view.group_index),
    ];
    let usual = usual
        .into_iter()
        .filter_map(|(role, tensor)| Some((role, tensor?)));
    let mut all = usual.chain(view.extras.iter().map(|(role, tensor)| (*role, tensor)));
    match all.find(|&(role, _)| !is_used(role)) {
        Some((_, unused)) => Err(Error::unsupported(format_args!(
            "{}: {} weights have no use for this tensor",
            unused.name(),
            table.name()
        ))),
        None => Ok(()),
    }
}

/// Codes of 4 bits have the same shapes whether they are offset, signed or FP4, so the shapes alone do not
/// show that a config is another tool's.
fn require_settings_to_fit(view: &View, table: &KernelTable, bits: usize) -> Result<()> {
    let stated = view.stated;
    let kind = |is_float| if is_float { "floats" } else { "integers" };
    let contradicts = |expected: &dyn std::fmt::Display, found: &dyn std::fmt::Display| {
        Err(view.refuse("quantization_config", expected, found))
    };
    if let Some(is_float) = stated.float.filter(|&is_float| is_float != table.is_float) {
        let expected = format!(
            "one for {}, whose codes are {}",
            table.name(),
            kind(table.is_float)
        );
        return contradicts(
            &expected,
            &format_args!("one that says the codes are {}", kind(is_float)),
        );
    }
    if let Some(found) = stated.bits.filter(|&stated| stated != bits) {
        return Err(view.refuse("bits", bits, found));
    }
    if stated.scattered && view.group_index.is_none() {
        return Err(view.refuse("activation order", "a g_idx tensor", "none"));
    }
    // Only FP4 has scales of one byte.
    let has_float_scales = view.scales.is_some_and(|it| it.dtype().size() > 1);
    if bits != 4 || !stated.is_from_checkpoint || !has_float_scales {
        return Ok(());
    }
    let is_under_its_name = stated.packing == Packing::CompressedTensors;
    if stated.is_compressed_tensors && !is_under_its_name {
        let found = "one of compressed-tensors, which calls 4-bit codes weight_packed";
        return contradicts(
            &"one of the tool that wrote these codes, such as w4afp8",
            &found,
        );
    }
    // No tool packs FP4 into words, and compressed-tensors' own FP4 states its bits.
    let is_in_words = view.weight.dtype().size() == 4;
    if table.is_float && (is_in_words || is_under_its_name && stated.bits.is_none()) {
        let expected = "one for compressed-tensors' int4, as the tensors are";
        return contradicts(&expected, &"one that says the codes are floats");
    }
    Ok(())
}
