//! An open device, and the way in which its failures become errors.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tilewright_graph::{Error, Result};
use tilewright_kernel::wgsl::Dialect;
use wgpu::{ErrorFilter, Features};

use crate::adapter::{self, Adapter, Extra};
use crate::launch::Repeats;
use crate::memory::Idle;

pub(crate) struct Context {
    pub name: String,
    pub identity: String,
    pub adapter: Adapter,
    pub dialect: Dialect,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub idle: Mutex<Idle>,
    pub repeats: Repeats,
    /// Why the device was lost, after which every call fails.
    lost: Arc<OnceLock<String>>,
}

impl Context {
    #[allow(unsafe_code)]
    pub fn open(index: usize, without: &[Extra]) -> Result<Context> {
        let (name, mut found) = (format!("wgpu:{index}"), adapter::find(without));
        if index >= found.len() {
            return Err(Error::Device(match found.len() {
                0 => "no Metal, Vulkan or DX12 adapter was found; install the GPU's Vulkan driver".into(),
                count => format!("there is no {name}; the last adapter is wgpu:{}", count - 1),
            }));
        }
        let (adapter, raw) = found.swap_remove(index);
        let request = raw.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features,
            required_limits: adapter.limits.clone(),
            // SAFETY: the only such feature is cooperative matrices, whose loads and stores the simulator checks.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        });
        let (device, queue) = pollster::block_on(request)
            .map_err(|error| Error::Device(format!("{} cannot be opened: {error}", adapter.name)))?;

        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |reason, message| _ = on_loss.set(format!("{reason:?} {message}")));
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(error.to_string())));
        let has = |feature| adapter.features.contains(feature);
        Ok(Context {
            name,
            identity: format!("{adapter}, {}", adapter.driver),
            dialect: Dialect {
                has_f16: has(Features::SHADER_F16),
                widens_fma: has(Features::SHADER_F64),
                splits: Vec::new(),
            },
            adapter,
            device,
            queue,
            idle: Mutex::default(),
            repeats: Repeats::default(),
            lost,
        })
    }

    fn check_alive(&self) -> Result<()> {
        let lost = |why: &String| format!("{} was lost ({}); open it again", self.name, why.trim());
        self.lost.get().map_or(Ok(()), |why| Err(Error::Device(lost(why))))
    }

    /// Makes calls that report their failures through the device. `bytes` is how much memory they ask for.
    pub fn attempt<T>(&self, doing: &str, bytes: usize, calls: impl FnOnce() -> T) -> Result<T> {
        self.check_alive()?;
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let result = calls();
        // Running out of memory makes the calls after it invalid, so it is the cause.
        let error = scopes.into_iter().rev().fold(None, |first, scope| first.or(pollster::block_on(scope.pop())));
        match error {
            None => self.check_alive().map(|()| result),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(self.out_of_memory(bytes)),
            Some(error) => Err(self.failure(doing, error)),
        }
    }

    /// The error for a call that failed, which may be the first sign that the device is lost.
    pub fn failure(&self, doing: &str, cause: impl std::fmt::Display) -> Error {
        self.wait().err().unwrap_or_else(|| Error::Device(format!("{} failed in {doing}: {cause}", self.name)))
    }

    pub fn out_of_memory(&self, requested: usize) -> Error {
        Error::OutOfMemory { device: self.name.clone(), requested, free: None }
    }

    /// Encodes commands and starts them.
    pub fn submit(&self, doing: &str, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.attempt(doing, 0, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            self.queue.submit([encoder.finish()]);
        })
    }

    pub fn wait(&self) -> Result<()> {
        // The outer device's `poll` panics when the device is lost.
        if let Some(Err(error)) = self.device.as_core().map(|core| core.poll(wgpu::wgt::PollType::wait_indefinitely()))
        {
            _ = self.lost.set(error.to_string());
        }
        self.check_alive()
    }
}
