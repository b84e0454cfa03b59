//! How many multiprocessors a GPU has, which sizes grids and splits. `wgpu` does not say.

use tilewright_kernel::Hardware;

/// What Vulkan tells of NVIDIA's and AMD's GPUs, or else a typical number.
pub fn count(adapter: &wgpu::Adapter, hardware: Hardware) -> u32 {
    let typical = match hardware {
        Hardware::Discrete => 48,
        Hardware::Integrated => 16,
        Hardware::Software => 4,
    };
    from_vulkan(adapter).filter(|&count| count > 0).unwrap_or(typical)
}

#[cfg(any(windows, target_os = "linux"))]
#[allow(unsafe_code)]
fn from_vulkan(adapter: &wgpu::Adapter) -> Option<u32> {
    use ash::vk;

    // SAFETY: the handle is only read, and is not kept.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, has) =
        (adapter.shared_instance(), |name| adapter.physical_device_capabilities().supports_extension(name));
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut query = vk::PhysicalDeviceProperties2::default();
    query = match () {
        () if instance.instance_api_version() < vk::API_VERSION_1_1 => return None,
        () if has(ash::nv::shader_sm_builtins::NAME) => query.push_next(&mut nvidia),
        () if has(ash::amd::shader_core_properties2::NAME) => query.push_next(&mut amd),
        () => return None,
    };
    // SAFETY: Vulkan 1.1 has the call, and the device has the extension whose structure it fills.
    unsafe { instance.raw_instance().get_physical_device_properties2(adapter.raw_physical_device(), &mut query) };
    Some(nvidia.shader_sm_count.max(amd.active_compute_unit_count))
}

#[cfg(not(any(windows, target_os = "linux")))]
fn from_vulkan(_: &wgpu::Adapter) -> Option<u32> {
    None
}
