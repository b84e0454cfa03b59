//! Modules, launches and CUDA graphs.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUjit_option, CUstream};
use tilewright_graph::{Error, Result};
use tilewright_kernel::ir::TileMap;
use tilewright_kernel::{Kernel, Launch};

use crate::Cuda;
use crate::context::{Context, check};

/// A compiled kernel.
pub struct Module {
    context: Arc<Context>,
    handle: sys::CUmodule,
    function: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    maps: Vec<TileMap>,
}

// SAFETY: the driver's handles may be used from any thread, and it locks them itself.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// `code` is a whole cubin, or PTX that ends in a NUL, which the driver compiles.
    pub(crate) fn load(context: &Arc<Context>, kernel: &Kernel, code: &[u8]) -> Result<Module> {
        let name = CString::new(kernel.name).map_err(|error| Error::Invalid(error.to_string()))?;
        let mut log = [0u8; 2048];
        let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
        let mut handle = null_mut();
        context.enter()?;
        // SAFETY: the code is whole, so the driver finds its end, and the options describe `log`.
        let status = unsafe {
            sys::cuModuleLoadDataEx(&mut handle, code.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        check(&format!("compiling {} {log}", kernel.name), status)?;
        let mut module = Module {
            context: context.clone(),
            handle,
            function: null_mut(),
            threads: kernel.threads,
            shared_bytes: kernel.shared_bytes(),
            maps: kernel.maps.clone(),
        };
        // SAFETY: the module is loaded, and the name ends in a NUL.
        check("finding a kernel", unsafe { sys::cuModuleGetFunction(&mut module.function, handle, name.as_ptr()) })?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        check("reserving shared memory", unsafe {
            sys::cuFuncSetAttribute(module.function, limit, module.shared_bytes as i32)
        })?;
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

fn address(launch: &Launch<Cuda>, buffer: usize) -> u64 {
    launch.buffers[buffer].memory.address + launch.buffers[buffer].offset as u64
}

/// Describes a buffer to the copy engine.
fn encode(launch: &Launch<Cuda>, map: &TileMap) -> Result<sys::CUtensorMap> {
    let extent = map.extent(&launch.arguments);
    let (sizes, strides) = (extent.sizes.map(u64::from), extent.strides.map(|stride| 2 * u64::from(stride)));
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: each array has one entry for each of the four axes, the strides for all but the first.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            (address(launch, map.buffer) + 2 * u64::from(extent.offset)) as *mut c_void,
            sizes.as_ptr(),
            strides.as_ptr(),
            [TileMap::LINE, map.lines, 1, 1].as_ptr(),
            [1; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check("describing a tensor", status).map(|()| encoded)
}

fn pointers<T>(values: &[T]) -> impl Iterator<Item = *mut c_void> {
    values.iter().map(|value| std::ptr::from_ref(value) as *mut c_void)
}

/// All that the driver is told of these launches. Lists with equal signatures can share a graph.
pub(crate) fn signature(launches: &[Launch<Cuda>]) -> Vec<u64> {
    let mut words = Vec::with_capacity(32 * launches.len());
    for launch in launches {
        words.extend([launch.module.function as u64, launch.blocks.into(), launch.overlap.into()]);
        words.extend((0..launch.buffers.len()).map(|buffer| address(launch, buffer)));
        words.extend(launch.arguments.iter().map(|&word| u64::from(word)));
    }
    words
}

/// Puts launches on a stream of the current context.
pub(crate) fn start(stream: CUstream, launches: &[Launch<Cuda>]) -> Result<()> {
    for launch in launches {
        let maps: Vec<_> = launch.module.maps.iter().map(|map| encode(launch, map)).collect::<Result<_>>()?;
        let addresses: Vec<_> = (0..launch.buffers.len()).map(|buffer| address(launch, buffer)).collect();
        let mut parameters: Vec<_> =
            pointers(&maps).chain(pointers(&addresses)).chain(pointers(&launch.arguments)).collect();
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
            sharedMemBytes: launch.module.shared_bytes,
            hStream: stream,
            attrs: &mut overlap,
            numAttrs: u32::from(launch.overlap),
        };
        // SAFETY: the parameters are the kernel's maps, buffers and words, as its PTX declares them, and the driver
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
    launches: Vec<Launch<Cuda>>,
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
        Ok(Recording { context: context.clone(), graph, launches })
    }

    /// Lets go of the memory, so that the graph keeps none alive.
    ///
    /// # Safety
    /// From now on it is started only in place of launches with its signature, which hold the same addresses.
    pub(crate) unsafe fn without_memory(mut self) -> Recording {
        self.launches.iter_mut().for_each(|launch| launch.buffers.clear());
        self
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
