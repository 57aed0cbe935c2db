//! PyTorch's tensors, borrowed without running any Python.
//!
//! After a layer's weights have streamed through the caches, each line of Python costs several
//! times what it does in a loop. So the usual call comes here. Whatever is unusual or wrong takes
//! the package's general path, which has the copies and the errors.

use crate::array::Array;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

struct Torch {
    tensor: Py<PyAny>,
    to_dlpack: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// `None` unless the process has imported PyTorch.
fn torch(py: Python<'_>) -> Option<&Torch> {
    let find = || {
        let module = py.import("sys")?.getattr("modules")?.get_item("torch")?;
        let dlpack = module.getattr("utils")?.getattr("dlpack")?;
        PyResult::Ok(Torch {
            tensor: module.getattr("Tensor")?.unbind(),
            to_dlpack: dlpack.getattr("to_dlpack")?.unbind(),
        })
    };
    TORCH.get_or_try_init(py, find).ok()
}

fn borrow(tensor: &Bound<PyAny>, name: &str) -> Option<Array> {
    let py = tensor.py();
    let capsule = torch(py)?.to_dlpack.bind(py).call1((tensor,)).ok()?;
    Array::import(&capsule, name, None).ok()
}

/// A contiguous CPU tensor of PyTorch's own class, whose memory holds its values and which needs no
/// gradients.
pub fn plain(tensor: &Bound<PyAny>, name: &str) -> Option<Array> {
    let py = tensor.py();
    let is_true = |flag: PyResult<Bound<PyAny>>| flag.and_then(|it| it.is_truthy()).unwrap_or(true);
    // The name comes first, so that NumPy's arrays do not search for PyTorch in every call.
    let class = tensor.get_type();
    if class.name().ok()? != "Tensor"
        || !class.is(&torch(py)?.tensor)
        || is_true(tensor.getattr(intern!(py, "requires_grad")))
        || is_true(tensor.call_method0(intern!(py, "is_neg")))
    {
        return None;
    }
    borrow(tensor, name).filter(|array| array.dense().is_ok())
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
