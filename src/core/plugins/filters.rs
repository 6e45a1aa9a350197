pub mod attribute;
pub mod labels;
pub mod pin;
pub mod prefix_affinity;
pub mod slo_headroom;
pub mod testing_header;
pub mod topology;
pub mod utilization;
