//! Misuse that must not compile.
//!
//! `TRYBUILD=overwrite cargo test --test compile_fail` rewrites the expected errors.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
