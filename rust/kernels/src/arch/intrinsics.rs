//! Saves each backend from writing the same `unsafe` block around every intrinsic.

/// Defines methods of `Simd` whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ (self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions. Pointers that are followed
            // come only through `unsafe` methods, whose callers vouch for them.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;
