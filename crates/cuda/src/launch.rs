//! Modules, launches and CUDA graphs.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUjit_option, CUstream};
use tilewright_graph::{Error, Result};
use tilewright_kernel::{Kernel, Launch, ptx};

use crate::Cuda;
use crate::context::{Context, check};

/// A compiled kernel.
pub struct Module {
    context: Arc<Context>,
    handle: sys::CUmodule,
    function: sys::CUfunction,
    threads: u32,
}

// SAFETY: the driver's handles may be used from any thread, and it locks them itself.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub(crate) fn compile(context: &Arc<Context>, kernel: &Kernel) -> Result<Module> {
        let c_string = |text: String| CString::new(text).map_err(|error| Error::Invalid(error.to_string()));
        let (source, name) = (c_string(ptx::emit(kernel, context.properties.sm))?, c_string(kernel.name.into())?);
        let mut log = [0u8; 2048];
        let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
        let mut handle = null_mut();
        context.enter()?;
        // SAFETY: the source ends in a NUL, and the options describe `log`.
        let status = unsafe {
            sys::cuModuleLoadDataEx(&mut handle, source.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        check(&format!("compiling {} {log}", kernel.name), status)?;
        let mut module = Module { context: context.clone(), handle, function: null_mut(), threads: kernel.threads };
        // SAFETY: the module is loaded, and the name ends in a NUL.
        check("finding a kernel", unsafe { sys::cuModuleGetFunction(&mut module.function, handle, name.as_ptr()) })?;
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if let Ok(stream) = self.context.enter() {
            // SAFETY: no launch holds the module any more, and those that were started have ended.
            unsafe {
                sys::cuStreamSynchronize(stream);
                sys::cuModuleUnload(self.handle);
            }
        }
    }
}

/// Puts launches on a stream of the current context.
pub(crate) fn start(stream: CUstream, launches: &[Launch<Cuda>]) -> Result<()> {
    for launch in launches {
        let addresses: Vec<u64> =
            launch.buffers.iter().map(|buffer| buffer.memory.address + buffer.offset as u64).collect();
        let pointers = addresses.iter().map(|address| std::ptr::from_ref(address) as *mut c_void);
        let mut parameters: Vec<_> =
            pointers.chain(launch.arguments.iter().map(|word| std::ptr::from_ref(word) as _)).collect();
        // SAFETY: all zeros is the attribute that is ignored.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.module.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream,
            attrs: &mut overlap,
            numAttrs: u32::from(launch.overlap),
        };
        // SAFETY: the parameters are the kernel's buffers and then its words, as its PTX declares them, and the driver
        // copies them before it returns. Kernels keep inside their buffers, which the simulator checks.
        let status =
            unsafe { sys::cuLaunchKernelEx(&config, launch.module.function, parameters.as_mut_ptr(), null_mut()) };
        check("launching a kernel", status)?;
    }
    Ok(())
}

/// A CUDA graph, and the modules and memory that it names.
pub struct Recording {
    context: Arc<Context>,
    graph: sys::CUgraphExec,
    _launches: Vec<Launch<Cuda>>,
}

// SAFETY: a graph may be used from any thread, by one at a time.
unsafe impl Send for Recording {}

impl Recording {
    /// Captures on a stream of its own, so that other threads go on using the device meanwhile.
    pub(crate) fn capture(context: &Arc<Context>, launches: Vec<Launch<Cuda>>) -> Result<Recording> {
        let stream = context.new_stream()?;
        let (mut template, mut graph) = (null_mut(), null_mut());
        let doing = "recording a graph";
        // SAFETY: the stream and the template are private to this call, and are destroyed on every path.
        unsafe {
            let began = check(
                doing,
                sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED),
            );
            let captured = began.and_then(|()| {
                start(stream, &launches).and(check(doing, sys::cuStreamEndCapture(stream, &mut template)))
            });
            let built = captured.and_then(|()| check(doing, sys::cuGraphInstantiateWithFlags(&mut graph, template, 0)));
            if !template.is_null() {
                sys::cuGraphDestroy(template);
            }
            sys::cuStreamDestroy_v2(stream);
            built?;
        }
        Ok(Recording { context: context.clone(), graph, _launches: launches })
    }

    pub(crate) fn start(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the graph's modules and memory live as long as it does.
        check("starting a graph", unsafe { sys::cuGraphLaunch(self.graph, stream) })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            // SAFETY: the driver lets a run that is under way finish first.
            unsafe { sys::cuGraphExecDestroy(self.graph) };
        }
    }
}
