//! The line that runs a model under each host, or why that host cannot load it.

use super::report::{Choice, Report};
use crate::hub::Source;
use anyhow::Result;
use moe_kernels::checkpoint::Outline;
use moe_kernels::host::Escaped;
use moe_kernels::{Checkpoint, Quantize};
use serde::Serialize;
use std::fmt::{self, Display};

const VLLM: &str = "vLLM";
/// `--kt-method` for each packed format.
const KT_METHODS: [(&str, &str); 9] = [
    ("bf16", "BF16"),
    ("f16", "BF16"),
    ("f32", "BF16"),
    ("fp8", "FP8"),
    ("k2", "RAWINT4"),
    ("awq", "GPTQ_INT4"),
    ("mxfp4", "MXFP4"),
    ("nvfp4", "NVFP4"),
    ("mxfp8", "MXFP8"),
];
/// Without a size, vLLM takes most of the machine's memory for its cache.
const VLLM_CACHE_BYTES: u64 = 2_000_000_000;

#[derive(Serialize)]
pub struct Launch {
    host: &'static str,
    /// For a shell, or under transformers for Python.
    command: String,
    /// Whether the weights that this line loads fit this machine.
    fits: bool,
    remark: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Unsuited {
    host: &'static str,
    reason: String,
}

/// A line, with whether it fits and any remark; or why there is none.
type Answer = Result<(String, bool, Option<&'static str>), String>;

struct Hosts<'a> {
    source: &'a Source,
    checkpoint: &'a Checkpoint,
    is_gated: bool,
    report: &'a Report,
}

pub fn all(
    source: &Source,
    outline: &Outline,
    report: &Report,
) -> Result<(Vec<Launch>, Vec<Unsuited>)> {
    let model = outline.model();
    let hosts = Hosts {
        source,
        checkpoint: model.checkpoint(),
        is_gated: model.activation().is_gated(),
        report,
    };
    let answers = [
        ("llama.cpp", hosts.llama_cpp()),
        (
            VLLM,
            hosts.vllm_refusal()?.map_or_else(|| Ok(hosts.vllm()), Err),
        ),
        ("SGLang", hosts.sglang()),
        ("transformers", hosts.transformers()),
    ];
    let (mut launches, mut unsuited) = (Vec::new(), Vec::new());
    for (host, answer) in answers {
        match answer {
            Ok((command, fits, remark)) => launches.push(Launch {
                host,
                command,
                fits,
                remark,
            }),
            Err(reason) => unsuited.push(Unsuited { host, reason }),
        }
    }
    Ok((launches, unsuited))
}

/// As one word for a shell.
fn quoted(text: &str) -> String {
    shlex::try_quote(text)
        .expect("an argument or a path has no NUL")
        .into()
}

impl Hosts<'_> {
    /// The model's id or folder, or its first GGUF file.
    fn name(&self) -> String {
        match (self.source.is_local(), self.checkpoint.is_gguf()) {
            (false, _) => self.source.model.clone(),
            (true, false) => self.checkpoint.folder().display().to_string(),
            (true, true) => self.checkpoint.settings().file().into(),
        }
    }

    /// The name and any revision, as arguments.
    fn arguments(&self) -> String {
        let revision = self.source.revision.as_deref();
        quoted(&self.name())
            + &revision.map_or(String::new(), |it| format!(" --revision {}", quoted(it)))
    }

    /// The variable that sets the precision, where a plug-in's own is not the plan's.
    fn precision_unless(&self, usual: &str) -> String {
        match &self.report.precision {
            own if own == usual => String::new(),
            own => format!("MOE_PRECISION={own} "),
        }
    }

    /// Of the ways that `--quantize` chooses among, the first that `fits`, or else the stored one.
    fn first_that(&self, fits: fn(&Choice) -> bool) -> &Choice {
        let mut choices = self
            .report
            .choices()
            .filter(|it| !it.holding.widen_codebooks);
        choices
            .find(|choice| fits(choice))
            .unwrap_or(&self.report.stored)
    }

    fn llama_cpp(&self) -> Answer {
        if !self.checkpoint.is_gguf() {
            return Err("it needs a GGUF release of the model".into());
        }
        let precision = self.precision_unless("fast");
        let flag = if self.source.is_local() { "-m" } else { "-hf" };
        let (name, threads) = (quoted(&self.name()), self.report.threads);
        let command = format!("{precision}moe exec llama-server {flag} {name} -t {threads}");
        let remark = self
            .source
            .revision
            .is_some()
            .then_some("-hf takes the main branch");
        Ok((command, self.report.stored.fits, remark))
    }

    /// Why vLLM, with our plug-in, cannot load the model. See `docs/vllm.md`.
    fn vllm_refusal(&self) -> Result<Option<String>> {
        if self.checkpoint.is_gguf() {
            return Ok(Some("it needs safetensors".into()));
        } else if !self.is_gated {
            return Ok(Some("on a CPU it refuses experts without a gate".into()));
        }
        let Some(config) = self.checkpoint.quantization()? else {
            return Ok(None);
        };
        let method = config.lower_case("quant_method")?;
        let algorithm = config.lower_case("quant_algo")?;
        let is_unusual_gptq =
            config.flag("desc_act")? == Some(true) || config.flag("sym")? == Some(false);
        let what = match (method.as_str(), algorithm.as_str()) {
            (_, "fp8_pb_wo" | "fp8_block_scales" | "w4a8_awq") => &algorithm,
            ("fp8", _) if self.checkpoint.says_fp4() => "FP4 experts beside FP8",
            ("awq", _) if config.lower_case("version")? == "gemv" => "AWQ's GEMV layout",
            ("gptq", _) if is_unusual_gptq => "GPTQ with desc_act or zero points",
            ("" | "fp8" | "awq" | "gptq" | "mxfp4" | "compressed-tensors", _) => return Ok(None),
            _ if method.starts_with("modelopt") => return Ok(None),
            _ => &method,
        };
        Ok(Some(format!("the plug-in does not load {what}")))
    }

    fn vllm(&self) -> (String, bool, Option<&'static str>) {
        let (precision, model) = (self.precision_unless("accurate"), self.arguments());
        let mut command = format!(
            "{precision}MOE_VLLM=1 vllm serve {model} --kv-cache-memory-bytes {VLLM_CACHE_BYTES}"
        );
        // A rank is its way to keep weights on one NUMA node.
        if let ranks @ 2.. = self.report.parts {
            command += &format!(" --tensor-parallel-size {ranks} --enable-expert-parallel");
        }
        (command, self.report.stored.fits, None)
    }

    fn sglang(&self) -> Answer {
        let choice = self.first_that(|choice| choice.fits_beside_gpu);
        let of_format = KT_METHODS
            .iter()
            .find(|row| choice.formats.contains(&row.0));
        let method = match (choice.holding.quantize, of_format) {
            _ if self.checkpoint.is_gguf() => "LLAMAFILE",
            (Some(Quantize::Int8), _) => "AMXINT8",
            (Some(_), _) => "AMXINT4",
            (None, Some(row)) => row.1,
            (None, None) => return Err(format!("no --kt-method reads {}", choice.formats[0])),
        };
        let (model, remark) = match self.checkpoint.is_gguf() {
            true => (
                "ORIGINAL".into(),
                "it needs an NVIDIA GPU, and the ORIGINAL safetensors for the rest",
            ),
            false => (self.arguments(), "it needs an NVIDIA GPU for the rest"),
        };
        let weights = match (self.source.is_local(), self.checkpoint.is_gguf()) {
            (true, _) => quoted(&self.name()),
            (false, true) => "GGUF_FILE".into(),
            (false, false) => format!("\"$(hf download --quiet {model})\""),
        };
        // One core is left to feed the GPU.
        let (threads, parts) = (
            self.report.threads.saturating_sub(1).max(1),
            self.report.parts,
        );
        let command = format!(
            "moe exec python -m sglang.launch_server --model {model} --kt-weight-path {weights} --kt-method {method} \
             --kt-cpuinfer {threads} --kt-threadpool-count {parts} --kt-num-gpu-experts 0"
        );
        Ok((command, choice.fits_beside_gpu, Some(remark)))
    }

    fn transformers(&self) -> Answer {
        if self.checkpoint.is_gguf() {
            return Err("it needs safetensors".into());
        }
        let fits_alone = self.first_that(|choice| choice.fits);
        let beside_gpu = self.first_that(|choice| choice.fits_beside_gpu);
        let needs_gpu = !fits_alone.fits && beside_gpu.fits_beside_gpu;
        let choice = if needs_gpu { beside_gpu } else { fits_alone };
        // A string of JSON is one of Python too.
        let string = |text: &str| serde_json::Value::from(text).to_string();
        let mut arguments = vec![string(&self.name())];
        arguments.extend(
            self.source
                .revision
                .as_deref()
                .map(|it| format!("revision={}", string(it))),
        );
        arguments.extend(needs_gpu.then(|| r#"device="cuda""#.into()));
        let quantize = choice
            .flags
            .and_then(|flags| flags.strip_prefix("--quantize "));
        arguments.extend(quantize.map(|name| format!("quantize={}", string(name))));
        if self.report.precision != "accurate" {
            arguments.push(format!("precision={}", string(&self.report.precision)));
        }
        // PyTorch's threads serve best, but they are not kept on their nodes.
        if let parts @ 2.. = self.report.parts {
            arguments.push(format!("threads={}, parts={parts}", self.report.threads));
        }
        let command = format!(
            "import moe_cpu.transformers; model = moe_cpu.transformers.load({})",
            arguments.join(", ")
        );
        Ok((command, choice.fits || needs_gpu, None))
    }
}

impl Launch {
    /// Whether its host can spread a model over machines.
    pub fn can_spread(&self) -> bool {
        self.host == VLLM
    }
}

impl Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lack = (!self.fits).then_some("it needs more memory");
        match Vec::from_iter(lack.into_iter().chain(self.remark)).join("; ") {
            remarks if remarks.is_empty() => writeln!(f, "  {}:", self.host)?,
            remarks => writeln!(f, "  {} ({remarks}):", self.host)?,
        }
        writeln!(f, "    {}", Escaped(&self.command))
    }
}

impl Display for Unsuited {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "  Not {}: {}", self.host, Escaped(&self.reason))
    }
}
