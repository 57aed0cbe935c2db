//! PyTorch's tensors, borrowed without running any Python.
//!
//! After a layer's weights have streamed through the caches, each line of Python costs several
//! times what it does in a loop. So the usual call comes here. Whatever is unusual or wrong takes
//! the package's general path, which has the copies and the errors.

use crate::array::Array;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

struct Torch {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    to_dlpack: Py<PyAny>,
    /// The keywords that make a new tensor of int32, and one of float32.
    of_routing: [Py<PyDict>; 2],
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// `None` unless the process has imported PyTorch.
fn torch(py: Python<'_>) -> Option<&Torch> {
    let find = || {
        let module = py.import("sys")?.getattr("modules")?.get_item("torch")?;
        let dlpack = module.getattr("utils")?.getattr("dlpack")?;
        let of_type = |name| {
            PyResult::Ok(
                [("dtype", module.getattr(name)?)]
                    .into_py_dict(py)?
                    .unbind(),
            )
        };
        PyResult::Ok(Torch {
            parameter: module.getattr("nn")?.getattr("Parameter")?.unbind(),
            of_routing: [of_type("int32")?, of_type("float32")?],
            tensor: module.getattr("Tensor")?.unbind(),
            to_dlpack: dlpack.getattr("to_dlpack")?.unbind(),
        })
    };
    TORCH.get_or_try_init(py, find).ok()
}

/// Any tensor of PyTorch's that DLPack can export.
pub fn borrow(tensor: &Bound<PyAny>, name: &str) -> Option<Array> {
    let py = tensor.py();
    let capsule = torch(py)?.to_dlpack.bind(py).call1((tensor,)).ok()?;
    Array::import(&capsule, name, None, Some(tensor.clone().unbind())).ok()
}

/// A contiguous CPU tensor of PyTorch's own class, whose memory holds its values and which needs no
/// gradients.
pub fn plain(tensor: &Bound<PyAny>, name: &str) -> Option<Array> {
    // The name comes first, so that NumPy's arrays do not search for PyTorch in every call.
    let is_named = tensor.get_type().name().ok()? == "Tensor";
    if !is_named || is_true(tensor.getattr(intern!(tensor.py(), "requires_grad"))) {
        return None;
    }
    values(tensor, name)
}

/// As [`plain`], but it may be a parameter, and gradients are no concern.
pub fn values(tensor: &Bound<PyAny>, name: &str) -> Option<Array> {
    strided(tensor, name).filter(|array| array.require_dense().is_ok())
}

/// As [`values`], with any strides.
pub fn strided(tensor: &Bound<PyAny>, name: &str) -> Option<Array> {
    let (py, class) = (tensor.py(), tensor.get_type());
    let torch = torch(py)?;
    let is_own = class.is(&torch.tensor) || class.is(&torch.parameter);
    if !is_own || is_true(tensor.call_method0(intern!(py, "is_neg"))) {
        return None;
    }
    borrow(tensor, name)
}

/// A question that fails counts as a yes, which leads to the general path.
fn is_true(answer: PyResult<Bound<PyAny>>) -> bool {
    answer.and_then(|it| it.is_truthy()).unwrap_or(true)
}

/// The first dimension of a tensor. PyTorch's `len` is written in Python, and its `shape` is not.
pub fn length(tensor: &Bound<PyAny>) -> Option<usize> {
    let shape = tensor.getattr(intern!(tensor.py(), "shape")).ok()?;
    shape.get_item(0).ok()?.extract().ok()
}

/// New tensors for ids and weights, beside a [`plain`] one.
pub fn empty_routing<'py>(
    like: &Bound<'py, PyAny>,
    shape: [usize; 2],
) -> PyResult<[Bound<'py, PyAny>; 2]> {
    let py = like.py();
    let [of_ids, of_weights] = &torch(py).expect("a plain tensor has found it").of_routing;
    let empty = |keywords: &Py<PyDict>| {
        like.call_method(
            intern!(py, "new_empty"),
            (shape[0], shape[1]),
            Some(keywords.bind(py)),
        )
    };
    Ok([empty(of_ids)?, empty(of_weights)?])
}

/// A new tensor of the type of `like`, once `fill` has written it.
pub fn filled<'py>(
    like: &Bound<'py, PyAny>,
    shape: &[usize],
    fill: impl FnOnce(&Array) -> PyResult<()>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = like.py();
    let tensor = like.call_method1(intern!(py, "new_empty"), (PyTuple::new(py, shape)?,))?;
    let Some(output) = borrow(&tensor, "output") else {
        return Ok(None);
    };
    fill(&output).map(|()| Some(tensor))
}

/// The body of an operator whose arguments are a layer's number, its inputs, a width and a type. It
/// tries the layer's entry in `shortcuts`, and then `general`.
///
/// It is native so as to enter no Python function. Under the huge frame of a compiled graph, each
/// such entry can cost CPython an `mmap` and a `munmap` of its stack.
#[pyfunction]
#[pyo3(signature = (shortcuts, general, *arguments))]
pub fn run_operator<'py>(
    shortcuts: &Bound<'py, PyDict>,
    general: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    if let [number, inputs @ .., _width, dtype] = &Vec::from_iter(arguments)[..]
        && dtype.is_none()
        && let number = number.call_method0(intern!(number.py(), "item"))?
        && let Some(shortcut) = shortcuts.get_item(number)?
    {
        let result = shortcut.call1(PyTuple::new(arguments.py(), inputs)?)?;
        if !result.is_none() {
            return Ok(result);
        }
    }
    general.call1(arguments)
}
