//! Sharing memory with other libraries through DLPack, whose capsules hold C structures.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};
use tilewright::{DType, DeviceName, HostBytes, Lent, Tensor};

use crate::device;
use crate::error::OrRaise;

const NAME: &CStr = c"dltensor_versioned";
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
const READ_ONLY: u64 = 1;

#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    array: Array,
}

#[repr(C)]
struct Array {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    element: Element,
    shape: *const i64,
    /// In elements; null for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
#[derive(Debug, PartialEq)]
struct Element {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl Element {
    fn of(dtype: DType) -> Element {
        let code = match dtype {
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
            DType::F16 | DType::F32 | DType::F64 => 2,
            DType::BF16 => 4,
            DType::Bool => 6,
        };
        Element { code, bits: 8 * dtype.size() as u8, lanes: 1 }
    }
}

fn row_major(shape: &[i64]) -> Vec<i64> {
    (1..=shape.len()).map(|next| shape[next..].iter().fold(1, |all, &size| size.saturating_mul(all))).collect()
}

/// Another library's memory on the host.
struct Imported {
    address: usize,
    len: usize,
    /// It is never marked as used, so freeing it calls its maker's deleter. That waits for the GIL without blocking.
    _capsule: Py<PyAny>,
}

impl HostBytes for Imported {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the capsule keeps this many bytes alive, and an empty slice needs only an aligned address.
        unsafe { std::slice::from_raw_parts(if self.len == 0 { 8 } else { self.address } as *const u8, self.len) }
    }
}

/// A tensor over the object's own memory; `None` if its elements are not in row-major order.
pub fn import(object: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
    let (py, options) = (object.py(), PyDict::new(object.py()));
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    let capsule = object.call_method(intern!(py, "__dlpack__"), (), Some(&options))?;
    // SAFETY: a capsule of this name holds a `Managed`, which lives as long as the capsule; any other object gives null.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), NAME.as_ptr()).cast::<Managed>().as_ref() };
    let Some(Managed { version: [1, _], array, .. }) = managed else {
        drop(PyErr::take(py));
        return Err(PyBufferError::new_err("the array's library does not speak DLPack 1"));
    };
    let dtype = DType::ALL.into_iter().find(|&dtype| Element::of(dtype) == array.element);
    let dtype = dtype.ok_or_else(|| PyTypeError::new_err(format!("Tilewright has no type for {:?}", array.element)))?;
    // SAFETY: the shape and the strides have an entry for each axis, unless they are null.
    let read = |list| unsafe { std::slice::from_raw_parts(list, array.rank as usize) };
    let [sizes, strides] = [array.shape, array.strides].map(|list| if list.is_null() { &[] } else { read(list) });
    let is_in_order =
        strides.iter().zip(row_major(sizes)).zip(sizes).all(|((&got, want), &size)| got == want || size == 1);
    if !is_in_order && !sizes.contains(&0) {
        return Ok(None);
    }
    let shape = Vec::from_iter(sizes.iter().map(|&size| size as usize));
    let address = array.data.expose_provenance() + array.byte_offset as usize;
    let len = shape.iter().fold(dtype.size(), |len, &size| len.saturating_mul(size));
    let tensor = match array.device {
        [CPU | PINNED, _] => {
            Tensor::from_shared(dtype, shape, Arc::new(Imported { address, len, _capsule: capsule.unbind() }))
        }
        [CUDA, index] => {
            let device = device::open(py, DeviceName::Cuda(index as usize), None)?;
            // SAFETY: the capsule keeps this many bytes alive on that GPU.
            let lent = unsafe { Lent::new(address as u64, len, Box::new(capsule.unbind())) };
            py.detach(|| device.borrow_memory(dtype, shape, lent)).or_raise()?
        }
        [kind, _] => {
            return Err(PyBufferError::new_err(format!("DLPack's device type {kind} is neither the CPU nor CUDA")));
        }
    };
    tensor.check().or_raise().map(|()| Some(tensor))
}

/// Where [`export`] hands a tensor out by default. A GPU other than NVIDIA's goes through the host.
pub fn device_of(tensor: &Tensor) -> [i32; 2] {
    match tensor.device().map(|device| device.kind()) {
        Some(DeviceName::Cuda(index)) => [CUDA, index as i32],
        _ => [CPU, 0],
    }
}

#[repr(C)]
struct Exported {
    managed: Managed,
    _lists: [Vec<i64>; 2],
    _owner: Box<dyn Any + Send>,
}

/// A capsule of a computed tensor's memory, which is read-only unless it is a copy.
pub fn export<'py>(py: Python<'py>, tensor: &Tensor, device: [i32; 2], is_copy: bool) -> PyResult<Bound<'py, PyAny>> {
    if device != [CPU, 0] && (is_copy || py.detach(|| device_of(tensor)) != device) {
        return Err(PyBufferError::new_err("a tensor is handed out where it is, or else on the CPU"));
    }
    let memory = || -> tilewright::Result<(usize, Box<dyn Any + Send>)> {
        Ok(match device[0] {
            CUDA => tensor.lend_memory().map(|lent| (lent.address() as usize, Box::new(lent) as _))?,
            _ if is_copy => {
                tensor.to_bytes().map(|mut bytes| (bytes.as_mut_ptr().expose_provenance(), Box::new(bytes) as _))?
            }
            _ => tensor.to_shared().map(|bytes| (bytes.bytes().as_ptr().expose_provenance(), Box::new(bytes) as _))?,
        })
    };
    let ((address, _owner), shape) =
        (py.detach(memory).or_raise()?, Vec::from_iter(tensor.shape().iter().map(|&size| size as i64)));
    let (data, strides, element) = (address as *mut u8, row_major(&shape), Element::of(tensor.dtype()));
    let array = Array {
        data,
        device,
        rank: shape.len() as i32,
        element,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let flags = if is_copy { 0 } else { READ_ONLY };
    let managed = Managed { version: [1, 0], context: std::ptr::null_mut(), deleter: Some(delete), flags, array };
    let exported = Box::into_raw(Box::new(Exported { managed, _lists: [shape, strides], _owner }));
    // SAFETY: the name is static, and either the capsule or whoever renames it frees the box.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(exported.cast(), NAME.as_ptr(), Some(drop_unused))) }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it is the first field of a box from `export`, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
}

unsafe extern "C" fn drop_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its name has not been taken, so the box is still its own.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, NAME.as_ptr()).cast());
        }
    }
}
