pub mod labels;
pub mod prefix_affinity;
pub mod testing_header;
pub mod utilization;
