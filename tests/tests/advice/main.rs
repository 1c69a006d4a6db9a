//! What a message advises ends the trouble. Each test meets a message, and then does as it says.

mod agents;
mod attestation;
mod files;
mod hosts;
mod installation;
mod jobs;
mod limits;
mod s3;
mod volumes;
