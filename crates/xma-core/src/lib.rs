//! Tensor views, op definitions and the backend interface of XMA.
