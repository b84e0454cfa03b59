//! PTX to machine code, through the compiler that comes with the driver.
//!
//! The driver's own calls cannot do this: loading PTX does not hand out the code and takes one module at a time, and
//! its linker makes relocatable code, which ignores `setmaxnreg` and serialises `wgmma`. The library behind them has
//! NVIDIA's PTX compiler interface, which makes whole programs on any number of threads.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

const LIBRARY: &str = if cfg!(windows) { "nvptxJitCompiler64.dll" } else { "libnvidia-ptxjitcompiler.so.1" };

type Handle = *mut c_void;
/// 0 is success.
type Status = c_int;

struct Compiler {
    create: unsafe extern "C" fn(*mut Handle, usize, *const c_char) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, *const *const c_char) -> Status,
    size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
    program: unsafe extern "C" fn(Handle, *mut c_void) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    _library: Library,
}

impl Compiler {
    /// One that is left over from another driver is refused.
    fn load(driver: u32) -> Result<Compiler, Box<dyn std::error::Error>> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the driver loads this library too, and the types are those of nvPTXCompiler.h.
        unsafe {
            let library = Library::new(LIBRARY)?;
            let version: unsafe extern "C" fn(*mut c_uint, *mut c_uint) -> Status =
                *library.get("nvPTXCompilerGetVersion")?;
            if version(&mut major, &mut minor) != 0 || 1000 * major + 10 * minor != driver {
                return Err(format!("it is for CUDA {major}.{minor}, unlike the driver").into());
            }
            Ok(Compiler {
                create: *library.get("nvPTXCompilerCreate")?,
                compile: *library.get("nvPTXCompilerCompile")?,
                size: *library.get("nvPTXCompilerGetCompiledProgramSize")?,
                program: *library.get("nvPTXCompilerGetCompiledProgram")?,
                destroy: *library.get("nvPTXCompilerDestroy")?,
                _library: library,
            })
        }
    }
}

/// The compiler's only option. A PTX target such as `sm_90a` has instructions that only its own GPU knows.
pub(crate) fn option(source: &str, sm: u32) -> String {
    format!("--gpu-name=sm_{sm}{}", if source.contains(&format!(".target sm_{sm}a")) { "a" } else { "" })
}

/// The cubin of PTX that ends in a NUL, or `None` if there is no compiler or it fails. The driver then takes the PTX
/// itself, and says what is wrong with it.
pub(crate) fn assemble(source: &str, sm: u32, driver: u32) -> Option<Vec<u8>> {
    static COMPILER: OnceLock<Option<Compiler>> = OnceLock::new();
    let warn =
        |error: &_| tracing::warn!(%error, "without {LIBRARY}, kernels compile one by one and are not kept on disk");
    let compiler = COMPILER.get_or_init(|| Compiler::load(driver).inspect_err(warn).ok()).as_ref()?;
    let (option, source) = (CString::new(option(source, sm)).ok()?, CStr::from_bytes_with_nul(source.as_bytes()).ok()?);
    let (mut handle, mut size) = (null_mut(), 0);
    // SAFETY: the strings end in a NUL, the cubin has the size that was asked for, and the handle is used by this
    // thread alone until it is destroyed.
    unsafe {
        if (compiler.create)(&mut handle, source.count_bytes(), source.as_ptr()) != 0 {
            return None;
        }
        let is_compiled =
            (compiler.compile)(handle, 1, &option.as_ptr()) == 0 && (compiler.size)(handle, &mut size) == 0;
        let mut cubin = vec![0u8; size];
        let is_copied = is_compiled && (compiler.program)(handle, cubin.as_mut_ptr().cast()) == 0;
        (compiler.destroy)(&mut handle);
        is_copied.then_some(cubin)
    }
}
