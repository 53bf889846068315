use citric_formats::{CodedRow, Trellis};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::Inputs;
use crate::matrix::{Layout, STRIP, Scratch};

fn cases() -> impl Strategy<Value = Case> {
    let cols = prop_oneof![1..70_usize, 150..330_usize, 470..520_usize, 1000..1100_usize];
    (1..70_usize, cols, 1..14_usize, any::<bool>(), any::<u64>())
        .prop_map(|(rows, cols, tokens, extreme, seed)| Case { rows, cols, tokens, extreme, seed })
}

/// Checks the chosen kernels of every instruction set against the reference and the scalar kernel.
fn check(chosen: impl Fn(&Kernel) -> bool) {
    let config = Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    };
    let kernels: Vec<_> = Kernel::all().into_iter().filter(chosen).collect();
    assert!(!kernels.is_empty());
    for kernel in kernels {
        let property = |case| {
            let scalar = kernel.run(Isa::SCALAR, case);
            prop_assert!(
                scalar.error() <= kernel.tolerance(),
                "scalar is off by {}",
                scalar.error()
            );
            for isa in Isa::available().into_iter().skip(1) {
                let outcome = kernel.run(isa, case);
                prop_assert!(
                    outcome.error() <= kernel.tolerance(),
                    "{} is off by {}",
                    isa.name(),
                    outcome.error()
                );
                if let Kernel::Round(_)
                | Kernel::Matrix(
                    Some(Format::Ternary { group: None }),
                    Rounding::Token { .. },
                ) = kernel
                {
                    prop_assert_eq!(
                        &outcome.got,
                        &scalar.got,
                        "{} has other integers than scalar",
                        isa.name()
                    );
                }
                let expected = scalar.got.iter().map(|&x| f64::from(x)).collect();
                let distance = Outcome { got: outcome.got, expected }.error();
                prop_assert!(
                    distance <= kernel.tolerance().min(2e-5),
                    "{} is {distance} from scalar",
                    isa.name()
                );
            }
            Ok(())
        };
        if let Err(failure) = TestRunner::new(config.clone()).run(&cases(), property) {
            panic!("{}: {failure}", kernel.name());
        }
        let ran: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
        println!("{}: ran on {}", kernel.name(), ran.join(", "));
    }
}

macro_rules! tests {
    ($($name:ident: $kernels:pat,)*) => {
        $(#[test]
        fn $name() {
            check(|kernel| matches!(kernel, $kernels));
        })*

        /// Fails to compile when a kernel has no test.
        fn _all_are_tested(kernel: Kernel) {
            match kernel { $($kernels)|* => {} }
        }
    };
}

tests! {
    matrices: Kernel::Matrix(..),
    attention: Kernel::Attention(_),
    recurrence: Kernel::Recurrence | Kernel::Convolution,
    signs: Kernel::Signs,
    nibbles: Kernel::Nibbles,
    rounding: Kernel::Round(_),
    norms: Kernel::Norm,
    rope: Kernel::Rope,
    rotation: Kernel::Rotation,
    activations: Kernel::Gate(_) | Kernel::SoftCap,
    softmax: Kernel::Softmax,
}

#[test]
fn values_that_are_not_finite_are_not_rounded_away() {
    for isa in Isa::available() {
        for (at, bad) in [(0, f32::NAN), (21, f32::NAN), (39, f32::INFINITY)] {
            let mut x = [1.0; 40];
            x[at] = bad;
            let token = Rounding::Token { floor: 1e-5 };
            for rounding in [Rounding::Blocks, Rounding::Groups, token, Rounding::BoundedToken] {
                let mut words = vec![0.0; rounding.row_words(x.len())];
                isa.round(rounding, &x, &mut words);
                let blocks: &[crate::block::Block] =
                    bytemuck::cast_slice(&words[..Rounding::Blocks.row_words(40)]);
                assert!(blocks[at / 32].scale.is_nan());
            }
            assert_eq!(isa.max(&x).is_nan(), bad.is_nan());
        }
    }
}

/// One outlier, once rotated, is equally large in every column.
#[test]
fn extreme_trellis_levels_times_even_inputs_do_not_overflow() {
    let pairs = Isa::available().into_iter().flat_map(|isa| Trellis::ALL.map(|it| (isa, it)));
    for ((isa, trellis), tokens) in pairs.flat_map(|pair| [(pair, 1), (pair, 40)]) {
        let (format, rounding) = (Format::Trellis(trellis), Rounding::BoundedToken);
        let layout = Layout::new(isa, Some(format), STRIP, 64);
        let (mut bytes, mut row) = (vec![0; layout.bytes()], CodedRow::new(format, 64));
        row.codes.fill(0);
        row.scales.fill(1.0);
        layout.pack_with(&mut bytes, &mut row, |_, _| {});
        let mut words = vec![0.0; rounding.row_words(64)];
        isa.round(rounding, &[-1.0; 64], &mut words);
        let (words, mut sums) = (words.repeat(tokens), vec![[0.0; STRIP]; tokens]);
        let inputs = Inputs::new(&words, 64, rounding);
        layout.multiply(&bytes, 0, inputs, &mut sums, &mut Scratch::default());
        let expected = 64.0 * trellis.middle();
        assert!(sums.as_flattened().iter().all(|sum| (sum / expected - 1.0).abs() < 0.01));
    }
}

#[test]
fn a_missing_instruction_set_is_named_with_the_choices() {
    let message = Isa::named("sparc").unwrap_err().to_string();
    assert!(message.contains("sparc") && message.contains("scalar"), "{message}");
}
