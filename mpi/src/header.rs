//! Generates `include/mpi.h` from the declarations. With `UPDATE_HEADER` set, the test rewrites it.

use std::fmt::Write;
use std::{env, fs};

use crate::abi::*;
use crate::*;

const SECTIONS: [(&str, &[Prototype]); 27] = [
    ("Initialization and environment", environment::PROTOTYPES),
    ("Errors", error::PROTOTYPES),
    ("Error handlers", handler::PROTOTYPES),
    ("Memory", memory::PROTOTYPES),
    ("Info", info::PROTOTYPES),
    ("Names", object::PROTOTYPES),
    ("Attributes", attribute::PROTOTYPES),
    ("Handles as integers", integers::PROTOTYPES),
    ("Groups", group::PROTOTYPES),
    ("Communicators", communicator::PROTOTYPES),
    ("Intercommunicators", intercommunicator::PROTOTYPES),
    ("Datatype constructors", datatype::constructors::PROTOTYPES),
    ("Decoding datatypes", datatype::queries::PROTOTYPES),
    ("Packing", datatype::packing::PROTOTYPES),
    ("Messages", message::PROTOTYPES),
    ("Buffers", buffered::PROTOTYPES),
    ("Probes", probe::PROTOTYPES),
    ("Requests", request::PROTOTYPES),
    ("Completion", request::completion::PROTOTYPES),
    ("Generalized requests", request::generalized::PROTOTYPES),
    ("Statuses", status::PROTOTYPES),
    ("Operations", operation::PROTOTYPES),
    ("Collectives", collective::PROTOTYPES),
    ("Windows", window::PROTOTYPES),
    ("Epochs", window::epochs::PROTOTYPES),
    ("One-sided operations", window::access::PROTOTYPES),
    ("These only raise MPI_ERR_UNSUPPORTED_OPERATION", unsupported::PROTOTYPES),
];

const PREAMBLE: &str = "/* Farside's header for the MPI 5.0 standard ABI. It is generated from the library's source. */
#ifndef MPI_H_ABI
#define MPI_H_ABI

#include <stdint.h>

#ifdef __cplusplus
extern \"C\" {
#endif

typedef intptr_t MPI_Aint;
typedef int64_t MPI_Offset;
typedef int64_t MPI_Count;
typedef int MPI_Fint;

typedef struct {
    int MPI_SOURCE;
    int MPI_TAG;
    int MPI_ERROR;
    int MPI_internal[5];
} MPI_Status;

#define MPI_DISPLACEMENT_CURRENT ((MPI_Offset)-1)
#define MPIX_ERR_PROC_FAILED MPI_ERR_PROC_ABORTED

";

const PROTOTYPE_MACROS: &str = "
/* Calls go through the GOT, which saves the jump through the PLT. */
#ifdef __has_attribute
#if __has_attribute(__noplt__)
#define FARSIDE_DIRECT __attribute__((__noplt__))
#endif
#endif
#ifndef FARSIDE_DIRECT
#define FARSIDE_DIRECT
#endif

/* Each call has a second name, for profilers. */
#define FARSIDE_CALL(result, name, arguments) FARSIDE_DIRECT result name arguments; result P##name arguments
";

/// The C declaration of `name`, whose type in `abi` is `rust_type`.
fn format_declaration(rust_type: &str, name: &str, is_large: bool) -> String {
    let rust_type = rust_type.replace(' ', "");
    let inner = |outer| rust_type.strip_prefix(outer)?.strip_suffix('>');
    let c_type = match (rust_type.as_str(), is_large) {
        ("Out<[Int;3]>", _) => return format!("int {name}[][3]"),
        _ if rust_type.starts_with("In<") => {
            return format!(
                "const {}",
                format_declaration(inner("In<").unwrap(), &format!("*{name}"), is_large)
            );
        }
        _ if rust_type.starts_with("Out<") => {
            return format_declaration(inner("Out<").unwrap(), &format!("*{name}"), is_large);
        }
        _ if rust_type.contains("_function") => return format!("MPI_{rust_type} *{name}"),
        ("...", _) => return rust_type,
        ("()", _) => "void".into(),
        ("Int" | "Char" | "Void" | "Double", _) => rust_type.to_lowercase(),
        ("N" | "D", false) => "int".into(),
        ("A", false) | ("D", true) => "MPI_Aint".into(),
        ("N" | "A", true) => "MPI_Count".into(),
        _ => format!("MPI_{rust_type}"),
    };
    format!("{c_type} {name}").trim_end().into()
}

fn format_prototypes(call: &Prototype) -> impl Iterator<Item = String> {
    let (form, name) = (call.words[0], call.words[call.words.len() - 1]);
    [false, true].into_iter().take(if form == "large" { 2 } else { 1 }).map(move |is_large| {
        // The names are in comments, so that they cannot collide with C++ keywords or macros.
        let argument = |&(name, rust_type): &(&str, &str)| {
            format_declaration(rust_type, "", is_large)
                + &if name.starts_with('_') { String::new() } else { format!(" /*{name}*/") }
        };
        let mut arguments: Vec<_> = call.arguments.iter().map(argument).collect();
        arguments.extend(
            arguments
                .is_empty()
                .then(|| "void".into())
                .or((name == "Pcontrol").then(|| "...".into())),
        );
        let result =
            format_declaration(if form == "plain" { call.owner } else { "Int" }, "", false);
        let (prefix, suffix) =
            (if form == "extension" { "MPIX" } else { "MPI" }, if is_large { "_c" } else { "" });
        format!("FARSIDE_CALL({result}, {prefix}_{name}{suffix}, ({}));\n", arguments.join(", "))
    })
}

fn generate_header() -> std::result::Result<String, std::fmt::Error> {
    let mut text = PREAMBLE.to_owned();
    HANDLES.iter().try_for_each(|(name, structure)| {
        writeln!(text, "typedef struct {structure} *MPI_{name};")
    })?;
    for (group, numbers) in NUMBERS {
        if group.starts_with("MPI_") {
            let values: Vec<_> =
                numbers.iter().map(|(name, value)| format!("    MPI_{name} = {value}")).collect();
            writeln!(text, "\ntypedef enum {group} {{\n{}\n}} {group};", values.join(",\n"))?;
            continue;
        }
        writeln!(text, "\n/* {group} */")?;
        numbers.iter().try_for_each(|(name, value)| {
            writeln!(
                text,
                "#define MPI_{name} {}",
                if *value < 0 { format!("({value})") } else { value.to_string() }
            )
        })?;
    }
    writeln!(text)?;
    for (name, arguments, result) in CALLBACKS {
        let arguments: Vec<_> =
            arguments.iter().map(|rust_type| format_declaration(rust_type, "", false)).collect();
        writeln!(
            text,
            "typedef {} MPI_{name}({});",
            format_declaration(result, "", false),
            arguments.join(", ")
        )?;
    }
    for object in ["Comm", "File", "Session", "Win"] {
        writeln!(text, "typedef MPI_{object}_errhandler_function MPI_{object}_errhandler_fn;")?;
    }
    for (c, values) in ADDRESSES {
        writeln!(text)?;
        values.iter().try_for_each(|(name, value)| {
            writeln!(text, "#define MPI_{} (({c}){value:#x})", name.trim_start_matches('_'))
        })?;
    }
    text += PROTOTYPE_MACROS;
    for (title, calls) in SECTIONS {
        write!(
            text,
            "\n/* {title} */\n{}",
            calls.iter().flat_map(format_prototypes).collect::<String>()
        )?;
    }
    Ok(text + "\n#undef FARSIDE_CALL\n\n#ifdef __cplusplus\n}\n#endif\n#endif\n")
}

#[test]
fn header_is_up_to_date() {
    let (path, header) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/include/mpi.h"), generate_header().unwrap());
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(path, &header).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == header,
        "run `UPDATE_HEADER=1 cargo test -p farside-mpi --lib`"
    );
}
