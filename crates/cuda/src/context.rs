use std::ffi::CStr;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use tilewright_graph::{Error, Result};

/// The oldest driver interface that has every call used here: CUDA 12.4, which came with driver 550.
const MIN_DRIVER: i32 = 12_040;
const MIN_SM: u32 = 75;

/// What the driver says of a GPU.
#[derive(Clone, Debug)]
pub struct Properties {
    /// The product name.
    pub name: String,
    /// The compute capability, as in `sm_90`.
    pub sm: u32,
    /// The number of multiprocessors.
    pub processors: u32,
    /// All its memory, in bytes.
    pub memory: usize,
    /// The newest CUDA that the driver offers, as in 12040 for 12.4.
    pub cuda: u32,
}

/// Turns a driver status into an error that says what was being done.
pub(crate) fn check(doing: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver leaves a static C string or null in `text`.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    Err(Error::Device(format!("CUDA failed in {doing}: {text} ({status:?})")))
}

/// Starts the driver and counts its GPUs, or says why it cannot be used.
pub fn device_count() -> Result<usize> {
    // SAFETY: this only tries to load NVIDIA's library. Every other call would panic without it.
    if !unsafe { sys::is_culib_present() } {
        let library = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so" };
        return Err(Error::Device(format!("no NVIDIA driver was found ({library}); install driver 550 or later")));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: the calls write one integer each.
    unsafe {
        check("reading the driver's version", sys::cuDriverGetVersion(&mut version))?;
        if version < MIN_DRIVER {
            let found = format!("{}.{}", version / 1000, version % 1000 / 10);
            return Err(Error::Device(format!(
                "the NVIDIA driver offers CUDA {found}; install driver 550 (CUDA 12.4) or later"
            )));
        }
        check("starting the driver", sys::cuInit(0))?;
        check("counting GPUs", sys::cuDeviceGetCount(&mut count))?;
    }
    Ok(count as usize)
}

/// A GPU's primary context and our stream in it.
pub(crate) struct Context {
    pub index: usize,
    pub properties: Properties,
    device: sys::CUdevice,
    handle: sys::CUcontext,
    stream: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, as `enter` does.
unsafe impl Send for Context {}
// SAFETY: as above; the driver locks them itself.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(index: usize) -> Result<Context> {
        let count = device_count()?;
        if index >= count {
            return Err(Error::Device(format!("there is no cuda:{index}; the driver sees {count} GPUs")));
        }
        let mut device = 0;
        // SAFETY: the call writes one integer.
        check("finding the GPU", unsafe { sys::cuDeviceGet(&mut device, index as i32) })?;
        let properties = properties(device)?;
        if properties.sm < MIN_SM {
            let Properties { name, sm, .. } = properties;
            return Err(Error::Device(format!("{name} is sm_{sm}; Tilewright needs sm_{MIN_SM} (Turing) or later")));
        }
        let mut handle = null_mut();
        // SAFETY: the call writes one handle, which `drop` releases.
        check("opening the GPU", unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, device) })?;
        let mut context = Context { index, properties, device, handle, stream: null_mut() };
        context.stream = context.new_stream()?;
        Ok(context)
    }

    /// Makes the context current on this thread and returns the stream.
    pub fn enter(&self) -> Result<sys::CUstream> {
        // SAFETY: the context is retained until `drop`.
        check("selecting the GPU", unsafe { sys::cuCtxSetCurrent(self.handle) }).map(|()| self.stream)
    }

    /// A stream that the caller destroys.
    pub fn new_stream(&self) -> Result<sys::CUstream> {
        self.enter()?;
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the context is current, and the call writes one handle.
        check("creating a stream", unsafe { sys::cuStreamCreate(&mut stream, flags) }).map(|()| stream)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: whatever uses the stream or the context holds an `Arc` of this, so nothing does any more.
        unsafe {
            if self.enter().is_ok_and(|stream| !stream.is_null()) {
                sys::cuStreamDestroy_v2(self.stream);
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

fn properties(device: sys::CUdevice) -> Result<Properties> {
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: the call writes one integer.
        check("querying the GPU", unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) })
            .map(|()| value as u32)
    };
    let (mut name, mut memory, mut cuda) = ([0u8; 256], 0, 0);
    // SAFETY: the driver writes at most 255 bytes of the name, and two integers.
    unsafe {
        check("querying the GPU", sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        check("querying the GPU", sys::cuDeviceTotalMem_v2(&mut memory, device))?;
        check("reading the driver's version", sys::cuDriverGetVersion(&mut cuda))?;
    }
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(Properties {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        sm: major * 10 + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        memory,
        cuda: cuda as u32,
    })
}
