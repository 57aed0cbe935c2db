//! `moe run` with its routing saved and given.

use crate::{Case, RUN};
use moe_kernels::checkpoint::Shard;
use moe_kernels::testing::{files, reference::wide, sample::Owned};
use moe_kernels::{Dtype, Precision};
use std::fs;

#[test]
fn saved_routing_is_the_oracles_and_can_be_given_back() {
    let case = Case::new("deepseek_v3", "bf16", 96);
    let path = |name: &str| case.folder.path().join(name);
    let report = case.json(&format!("{RUN} --save-routing"));
    let first = fs::read(path("io/out")).unwrap();
    let saved = Shard::open(&path("io/out")).unwrap();
    let integers = |name| saved.tensor(name).unwrap().to_i64().unwrap();

    let oracle = &case.generated.oracle;
    let route = |token: &[f32]| {
        oracle
            .routing
            .route(&oracle.router.times(&wide(token)), None)
    };
    let ids = Vec::from_iter(
        case.hidden
            .chunks(96)
            .flat_map(route)
            .map(|(id, _)| id as i64),
    );
    assert_eq!(integers("topk_ids"), ids);
    let counts = Vec::from_iter((0..8).map(|id| ids.iter().filter(|&&it| it == id).count() as i64));
    assert_eq!(saved.shape("expert_counts").unwrap(), [1, 8]);
    assert_eq!(report["expert_counts"], serde_json::json!(counts));
    assert_eq!(integers("expert_counts"), counts);

    fs::rename(path("io/out"), path("chosen")).unwrap();
    case.refuses(
        &RUN.replace("io/out", "chosen --routing chosen"),
        "which is an input",
    );
    case.json(&format!("{RUN} --save-routing --routing chosen"));
    assert_eq!(fs::read(path("io/out")).unwrap(), first);
    case.errors().within(Precision::Accurate).unwrap();
}

#[test]
fn given_routing_is_used_and_one_that_does_not_fit_is_refused() {
    let case = Case::new("mixtral", "bf16", 96);
    let give = |[tokens, top_k]: [usize; 2], id: u32| {
        let ids = Owned::packed(Dtype::I32, 32, [tokens, top_k], |_, _| id);
        let weights = Owned::floats(Dtype::F32, &[5, 2], &mut [0.5; 10]);
        let names = ["topk_ids".into(), "topk_weights".into()];
        let file = files::safetensors(names.iter().zip([&ids, &weights]));
        fs::write(case.folder.path().join("given"), file).unwrap();
        format!("{RUN} --routing given")
    };
    case.refuses(
        &give([5, 3], 0),
        "given: topk_ids: expected shape [tokens, 2], found I32 [5, 3]",
    );
    case.refuses(
        &give([4, 2], 0),
        "given: topk_ids: expected 5 tokens, found 4",
    );
    case.refuses(
        &give([5, 2], 8),
        "given: topk_ids: expected -1 to 7, found 8",
    );
    case.refuses(
        &format!("{RUN} --routing io/in"),
        "tensor topk_ids is missing",
    );
    let counts = &case.json(&give([5, 2], 3))["expert_counts"];
    assert_eq!(*counts, serde_json::json!([0, 0, 0, 10, 0, 0, 0, 0]));
    assert!(case.errors().whole > 0.5);
}
