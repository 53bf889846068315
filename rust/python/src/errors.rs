//! Which Python exception each failure becomes.

use std::fmt::Display;

use citric_engine::Error;
use pyo3::{PyErr, import_exception};

import_exception!(citric_rs.errors, CitricError);
import_exception!(citric_rs.errors, ModelError);
import_exception!(citric_rs.errors, RequestError);
import_exception!(citric_rs.errors, ContextOverflowError);

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::ContextOverflow { .. } => ContextOverflowError::new_err(message),
        Error::EmptyPrompt
        | Error::TokenOutOfRange { .. }
        | Error::Parameter { .. }
        | Error::OverBudget { .. }
        | Error::LogitsTooLarge { .. }
        | Error::Options(_)
        | Error::NoSketch
        | Error::NoHead
        | Error::Constraint(_)
        | Error::NoTokenLeft => RequestError::new_err(message),
        Error::NotFinite | Error::Model(_) => ModelError::new_err(message),
        Error::Threads(_) | Error::Closed | Error::Forked | Error::Panic(_) => {
            CitricError::new_err(message)
        }
    }
}

pub fn model_error(error: impl Display) -> PyErr {
    ModelError::new_err(error.to_string())
}

pub fn machine_error(error: impl Display) -> PyErr {
    CitricError::new_err(error.to_string())
}
