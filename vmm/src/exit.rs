/// How the guest stopped itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    PowerOff,
    /// A reboot, a triple fault, or a panic if the kernel is told to reboot after one.
    Reboot,
}
