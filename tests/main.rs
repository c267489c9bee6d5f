//! Tests of the built binary, through its command line and its port. Only Slack is faked.

mod accepting;
mod authoring;
mod confinement;
mod crashes;
mod fan_out;
mod gates;
mod passes;
mod pr_review;
mod running;
mod scheduling;
mod slack;
mod support;
mod workspaces;
